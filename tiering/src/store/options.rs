//! How S3 is asked to keep objects.

use esker_types::NodeOption::{KmsKey, ServerSideEncryption, StorageClass};

use crate::Error;
use crate::error::Result;

/// The storage classes whose objects can be read without a restore.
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
    /// Applies only to fragments. Every other object is small or short-lived, and would cost more
    /// in a colder class.
    pub storage_class: Option<String>,
    pub encryption: Option<String>,
    pub kms_key: Option<String>,
}

impl StoreOptions {
    pub(super) fn check_for_s3(&self) -> Result<()> {
        let (class, encryption) = (self.storage_class.as_deref(), self.encryption.as_deref());
        let message = if let Some(class) = class.filter(|it| !STORAGE_CLASSES.contains(it)) {
            let cause = if ARCHIVE_CLASSES.contains(&class) {
                "needs a restore before each read"
            } else {
                "is not known"
            };
            let classes = STORAGE_CLASSES.join(", ");
            format!("the storage class {class:?} {cause}: give {StorageClass} one of {classes}")
        } else if let Some(encryption) = encryption.filter(|it| !ENCRYPTIONS.contains(it)) {
            format!(
                "the encryption {encryption:?} is not known: give {ServerSideEncryption} one of {}",
                ENCRYPTIONS.join(", ")
            )
        } else if self.kms_key.is_some() && matches!(encryption, None | Some("AES256")) {
            format!("{KmsKey} is only for KMS encryption: give {ServerSideEncryption} aws:kms")
        } else {
            return Ok(());
        };
        Err(Error::Misconfigured(message))
    }

    pub(super) fn check_for_directory(&self) -> Result<()> {
        let options = [
            (StorageClass, &self.storage_class),
            (ServerSideEncryption, &self.encryption),
            (KmsKey, &self.kms_key),
        ];
        match options.iter().find(|(_, value)| value.is_some()) {
            Some((option, _)) => Err(Error::Misconfigured(format!(
                "a directory cannot honour {option}: leave it out, or use an s3:// object store"
            ))),
            None => Ok(()),
        }
    }
}
