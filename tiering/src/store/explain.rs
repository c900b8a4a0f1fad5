//! Turns a store's errors into one sentence with the cause and the fix.

use std::error::Error as _;
use std::io::{self, ErrorKind};
use std::iter::successors;

use esker_types::NodeOption::{KmsKey, ServerSideEncryption, StorageClass};
use object_store::Error as StoreError;
use object_store::path::Path;

use super::counters::Operation;
use crate::Error;

/// The cause that is given when the key is good, and lacks a permission.
pub const REFUSED_ACCESS: &str = "refused access";
const CHECK_KEYS: &str = "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the AWS profile";
const SET_REGION: &str = "set AWS_REGION to the bucket's region";

/// A bulk delete succeeds as a request, and names the code for each key.
const REFUSED: [&str; 2] = ["403 Forbidden", "AccessDenied"];
/// How S3 and a directory say that a range starts beyond the object's end.
const CUT_SHORT: [&str; 2] = ["InvalidRange", "Wanted range starting at"];

/// Makes a missing object `None`. A missing bucket has the same status, and stays an error.
pub fn optional<T>(outcome: object_store::Result<T>) -> object_store::Result<Option<T>> {
    match outcome {
        Err(StoreError::NotFound { source, .. })
            if !source.to_string().contains("NoSuchBucket") =>
        {
            Ok(None)
        }
        other => other.map(Some),
    }
}

pub(super) fn explain(
    location: &str,
    operation: Operation,
    key: &Path,
    error: &StoreError,
) -> Error {
    let causes = || successors(error.source(), |&cause| cause.source());
    if let Some(explained) = causes().find_map(|cause| cause.downcast_ref::<Error>()) {
        return explained.clone();
    }
    let text = error.to_string();
    if let Some(cause_and_fix) = misconfiguration(&text) {
        return Error::Misconfigured(format!("{location} {cause_and_fix}"));
    }
    if text.contains("InvalidObjectState") {
        return Error::damaged(key, "it was archived, and must be restored to a readable class");
    }
    if REFUSED.iter().any(|mark| text.contains(mark)) {
        let action = match operation {
            Operation::Put => "s3:PutObject",
            Operation::Get => "s3:GetObject and s3:ListBucket",
            Operation::List => "s3:ListBucket",
            Operation::Delete => "s3:DeleteObject",
        };
        return Error::Misconfigured(format!(
            "{location} {REFUSED_ACCESS}: allow the key {action}"
        ));
    }
    if matches!(error, StoreError::NotFound { .. }) {
        return Error::Missing { key: key.to_string() };
    }
    if CUT_SHORT.iter().any(|mark| text.contains(mark)) {
        return Error::damaged(key, "it is cut short");
    }
    // The innermost cause is the most informative. A reply's XML body is cut off, since it is not
    // meant for people.
    let cause = causes().last().map_or(text, ToString::to_string);
    let cause = cause.split(['<', '\n']).next().unwrap_or_default().trim_end_matches([':', ' ']);
    match causes().find_map(|cause| cause.downcast_ref::<io::Error>()).map(io::Error::kind) {
        Some(ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem) => Error::Misconfigured(
            format!("{location} {REFUSED_ACCESS} ({cause}): let Esker read and write there"),
        ),
        Some(ErrorKind::StorageFull) => {
            Error::Unavailable(format!("{location} is full: make room on its disk"))
        }
        _ => Error::Unavailable(format!(
            "{location} is unavailable ({cause}): check that the store is up and, for S3, that \
             AWS_ENDPOINT_URL or AWS_REGION points at it"
        )),
    }
}

/// The cause and the fix, if `text` names a known misconfiguration. `object_store` keeps S3's error
/// codes only in the text of its errors.
fn misconfiguration(text: &str) -> Option<String> {
    let change_class = format!("give another {StorageClass}");
    let check_kms = format!("correct {ServerSideEncryption} and {KmsKey}, or leave them out");
    // Each row has the text to look for, the cause and the fix.
    let known: &[(&str, &str, &str)] = &[
        (
            "NoSuchBucket",
            "is in a bucket that does not exist",
            "create the bucket, or correct its name",
        ),
        ("InvalidBucketName", "is not in a valid bucket", "correct the bucket's name"),
        ("InvalidAccessKeyId", "refused the access key", CHECK_KEYS),
        ("SignatureDoesNotMatch", "refused the secret key", CHECK_KEYS),
        ("ExpiredToken", "refused an expired session token", "renew the credentials"),
        ("InvalidToken", "refused the session token", "check AWS_SESSION_TOKEN"),
        ("RequestTimeTooSkewed", "refused this machine's time", "set the clock"),
        ("AuthorizationHeaderMalformed", "is in another region", SET_REGION),
        ("incorrectly configured region", "is in another region", SET_REGION),
        ("InvalidStorageClass", "does not offer the storage class", &change_class),
        ("KMS is not configured", "cannot encrypt", &check_kms),
        ("KMS.NotFoundException", "does not know the KMS key", &check_kms),
        ("KMS.DisabledException", "cannot use a disabled KMS key", "enable that key"),
        ("kms:GenerateDataKey", "may not use the KMS key", "allow kms:GenerateDataKey on it"),
        ("kms:Decrypt", "may not use the KMS key", "allow kms:Decrypt on it"),
        ("401 Unauthorized", "refused the key", CHECK_KEYS),
    ];
    let (_, cause, fix) = known.iter().find(|(mark, ..)| text.contains(mark))?;
    Some(format!("{cause}: {fix}"))
}
