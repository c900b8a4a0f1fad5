//! How S3 is asked to keep objects.

use crate::Error;
use crate::error::Result;

/// Those whose objects can be read at once.
const STORAGE_CLASSES: [&str; 6] = [
    "STANDARD",
    "STANDARD_IA",
    "ONEZONE_IA",
    "INTELLIGENT_TIERING",
    "GLACIER_IR",
    "REDUCED_REDUNDANCY",
];
pub const ARCHIVE_CLASSES: [&str; 2] = ["GLACIER", "DEEP_ARCHIVE"];
const ENCRYPTIONS: [&str; 3] = ["AES256", "aws:kms", "aws:kms:dsse"];

/// What is not given is left to the bucket's defaults.
#[derive(Clone, Debug, Default)]
pub struct StoreOptions {
    /// For fragments. Everything else is small or short-lived, and costs more in a colder class.
    pub storage_class: Option<String>,
    pub encryption: Option<String>,
    pub kms_key: Option<String>,
}

impl StoreOptions {
    pub(super) fn check_for_s3(&self) -> Result<()> {
        let (class, encryption) = (self.storage_class.as_deref(), self.encryption.as_deref());
        let refusal = if let Some(class) = class.filter(|it| !STORAGE_CLASSES.contains(it)) {
            let cause = if ARCHIVE_CLASSES.contains(&class) {
                "needs a restore before each read"
            } else {
                "is not known"
            };
            let classes = STORAGE_CLASSES.join(", ");
            format!("the storage class {class:?} {cause}: give --storage-class one of {classes}")
        } else if let Some(encryption) = encryption.filter(|it| !ENCRYPTIONS.contains(it)) {
            format!(
                "the encryption {encryption:?} is not known: give --server-side-encryption one of {}",
                ENCRYPTIONS.join(", ")
            )
        } else if self.kms_key.is_some() && matches!(encryption, None | Some("AES256")) {
            "--kms-key is only for KMS encryption: give --server-side-encryption aws:kms".into()
        } else {
            return Ok(());
        };
        Err(Error::Misconfigured(refusal))
    }

    pub(super) fn check_for_directory(&self) -> Result<()> {
        let flags = [
            ("--storage-class", &self.storage_class),
            ("--server-side-encryption", &self.encryption),
            ("--kms-key", &self.kms_key),
        ];
        flags.iter().find(|(_, value)| value.is_some()).map_or(Ok(()), |(flag, _)| {
            Err(Error::Misconfigured(format!(
                "a directory cannot honour {flag}: leave it out, or use an s3:// object store"
            )))
        })
    }
}
