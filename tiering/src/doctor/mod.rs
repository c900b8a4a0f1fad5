//! Checks whether Esker can use a store. The checks write only one scratch key, so they are safe
//! while a cluster is running.

mod finding;
mod rules;

use bytes::Bytes;
use object_store::path::Path;

pub use finding::{Finding, Severity};

use crate::{Bucket, Document, Error, Owner, Ownership, Store, keys};

const CONTENT: &[u8] = b"esker doctor wrote this, and it may be deleted";
const USE_ANOTHER: &str = "upgrade the store, or use one that follows S3 in this";

impl Store {
    /// Tries each kind of request that Esker makes, and reads the bucket's rules. A check is
    /// skipped if it depends on a check that failed.
    pub async fn examine(&self, random_id: u64) -> Vec<Finding> {
        let owner = self.ownership().await;
        let ownership = owner.clone().ok().flatten();
        // If listing failed only for lack of a permission, the other checks may still pass. Any
        // other failure to reach the store would fail them too.
        let is_reachable = owner.as_ref().err().is_none_or(|error| {
            error.is_loss() || error.to_string().contains(crate::store::REFUSED_ACCESS)
        });
        let owner = owner.map(|owner| match owner {
            None => "the prefix is unused".into(),
            Some(it) => format!("cluster {}, generation {}, owns it", it.cluster, it.generation),
        });
        let mut findings = vec![Finding::of("list", owner)];
        if let Some(ownership) = ownership {
            findings.extend(self.find_losses(ownership).await);
        }
        if is_reachable {
            findings.extend(self.probe(&keys::scratch(random_id)).await);
            if let Some(bucket) = &self.s3 {
                findings.extend(rules::examine(bucket).await);
            }
        }
        findings
    }

    /// A finding for the owner object and for the catalog, if they are missing.
    async fn find_losses(&self, ownership: Ownership) -> Vec<Finding> {
        let Ownership { cluster, generation, has_claim, .. } = ownership;
        let missing = |check, verdict, key: Path| Finding {
            check,
            verdict,
            detail: format!("{key} is missing"),
            next_step: Some(
                "find what deletes objects there, and start the cluster, which writes it again"
                    .into(),
            ),
        };
        let mut findings = Vec::new();
        if !has_claim {
            findings.push(missing("owner", Severity::Warning, keys::owner(generation)));
        }
        let bucket = Bucket::new(self.clone(), Owner::founder(cluster));
        let lacks_catalog = async {
            // A catalog is published before the first upload, so this has to be asked first.
            let has_topics = self.has_topics(cluster).await?;
            let catalog = bucket.read_document_chain(Document::Public("catalog"), &[]).await?;
            Ok(has_topics && catalog.is_none())
        };
        match lacks_catalog.await {
            Ok(true) => {
                findings.push(missing("catalog", Severity::Fault, keys::state(cluster, "catalog")));
            }
            Ok(false) => {}
            Err(Error::Missing { key }) => {
                findings.push(missing("catalog", Severity::Fault, Path::from(key)));
            }
            Err(error) => findings.push(Finding::of("catalog", Err(error))),
        }
        findings
    }

    async fn probe(&self, key: &Path) -> Vec<Finding> {
        let require = |holds: bool, passed: &str, failed: &str| {
            let fault = || Error::Misconfigured(format!("{self} {failed}: {USE_ANOTHER}"));
            holds.then(|| passed.to_owned()).ok_or_else(fault)
        };
        let put = self.put_fragment(key, Bytes::from_static(CONTENT).into()).await;
        let is_written = put.is_ok();
        let mut findings = vec![Finding::of("put", put.map(|()| "an object was stored".into()))];
        if !is_written {
            // The put may have succeeded and lost its reply.
            let _ = self.delete(vec![key.clone()]).await;
            return findings;
        }
        let get = self.get(key).await;
        let get = get.and_then(|it| require(it == CONTENT, "it was read back", "gave other bytes"));
        let range = self.get_range(key, 6..12).await.and_then(|it| {
            require(it == CONTENT[6..12], "part of it was read back", "gave the wrong range")
        });
        let create = async {
            let is_refused = self.create(key, "a rival".into()).await?.is_some();
            require(is_refused, "a second write was refused", "ignores If-None-Match")
        };
        let create = create.await;
        let delete = async {
            self.delete(vec![key.clone()]).await?;
            require(self.find(key).await?.is_none(), "it was removed", "kept a deleted object")
        };
        let mut delete = Finding::of("delete", delete.await);
        if let Some(next_step) = &mut delete.next_step {
            *next_step += &format!(", and remove {key} if it is still there");
        }
        let checks = [("get", get), ("range get", range), ("create-only put", create)];
        findings.extend(checks.map(|(check, outcome)| Finding::of(check, outcome)));
        findings.push(delete);
        findings
    }
}
