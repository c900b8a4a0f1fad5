//! The flags that say how objects are written.

use esker_tiering::StoreOptions;

#[derive(Clone, clap::Args)]
pub struct Options {
    /// The S3 storage class of fragments
    #[arg(long, value_name = "CLASS", env = "ESKER_STORAGE_CLASS")]
    storage_class: Option<String>,
    /// AES256, aws:kms or aws:kms:dsse
    #[arg(long, value_name = "KIND", env = "ESKER_SERVER_SIDE_ENCRYPTION")]
    server_side_encryption: Option<String>,
    /// The key for aws:kms encryption
    #[arg(long, value_name = "KEY", env = "ESKER_KMS_KEY")]
    kms_key: Option<String>,
}

impl From<Options> for StoreOptions {
    fn from(Options { storage_class, server_side_encryption, kms_key }: Options) -> StoreOptions {
        StoreOptions { storage_class, encryption: server_side_encryption, kms_key }
    }
}
