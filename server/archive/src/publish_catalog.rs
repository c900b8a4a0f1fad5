//! The steps of publishing that only the catalog's leader takes.

use esker_tiering::Error;
use esker_types::Term;

use crate::archive::Archive;
use crate::catalog_writer::CatalogWriter;

/// The writer of the last term in which this node has published the catalog.
#[derive(Default)]
pub struct TermWriter {
    term: Term,
    writer: CatalogWriter,
}

impl Archive {
    /// Returns the version that the bucket now has, and whether anything had to be written.
    pub(crate) async fn write_led_catalog(&self) -> Result<(u64, bool), Error> {
        let mut last = self.catalog_writer.lock().await;
        let (term, catalog) = self.cluster.catalog_group.led_catalog().ok_or(Error::Stopped)?;
        if last.term != term {
            // Another leader may have removed the objects of the earlier term.
            *last = TermWriter { term, writer: CatalogWriter::default() };
        }
        let has_written = last.writer.write(self.bucket(), &catalog).await?;
        Ok((catalog.version, has_written))
    }

    /// The next write replaces what is lost, and reports it.
    pub(crate) async fn look_for_lost_catalog(&self) -> Result<(), Error> {
        let mut last = self.catalog_writer.lock().await;
        last.writer.look_for_losses(self.bucket()).await
    }

    pub(crate) async fn remove_late_catalog_objects(&self) -> Result<(), Error> {
        let last = self.catalog_writer.lock().await;
        last.writer.remove_late_objects(self.bucket()).await
    }
}
