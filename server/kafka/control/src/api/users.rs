//! DescribeUserScramCredentials and AlterUserScramCredentials. A client sends a salted password,
//! of which only further hashes are kept.

use std::collections::BTreeMap;

use esker_access::scram::{Credential, Hash, ITERATIONS};
use esker_access::{Change, NAME_BYTES_MAX, User, Users, random_word};
use esker_cluster::ApiError;
use kafka_protocol::ResponseError::{
    DuplicateResource, ResourceNotFound, UnacceptableCredential, UnsupportedSaslMechanism,
};
use kafka_protocol::messages::alter_user_scram_credentials_request::{
    ScramCredentialDeletion, ScramCredentialUpsertion,
};
use kafka_protocol::messages::alter_user_scram_credentials_response::AlterUserScramCredentialsResult;
use kafka_protocol::messages::describe_user_scram_credentials_response::{
    CredentialInfo, DescribeUserScramCredentialsResult,
};
use kafka_protocol::messages::{
    AlterUserScramCredentialsRequest, AlterUserScramCredentialsResponse,
    DescribeUserScramCredentialsRequest, DescribeUserScramCredentialsResponse,
};

use crate::broker::Broker;
use crate::requests::{check_size, repeated};
use crate::responses::{error_fields, text};
use crate::session::Caller;

const SALT_BYTES_MAX: usize = 256;

fn unknown() -> ApiError {
    ApiError::new(ResourceNotFound, "There is no such user or credential.")
}

pub async fn describe(
    broker: &Broker,
    _: &Caller,
    request: DescribeUserScramCredentialsRequest,
) -> DescribeUserScramCredentialsResponse {
    let (users, asked) =
        (broker.cluster.catalog().access.users.clone(), request.users.unwrap_or_default());
    let names = asked.iter().map(|user| user.name.as_str());
    let repeated = repeated(names.clone());
    let found: BTreeMap<&str, Result<&User, ApiError>> = match asked.is_empty() {
        true => users.iter().map(|(name, user)| (name.as_str(), Ok(user))).collect(),
        false => names
            .map(|name| match repeated.contains(name) {
                true => (name, Err(ApiError::new(DuplicateResource, "The user is named twice."))),
                false => (name, users.get(name).ok_or_else(unknown)),
            })
            .collect(),
    };
    let results = found.into_iter().map(|(name, user)| {
        let (code, message) = error_fields(&user);
        let infos = user.into_iter().flat_map(|user| user.credentials.values()).map(|it| {
            let info = CredentialInfo::default().with_mechanism(it.hash as i8);
            info.with_iterations(it.iterations as i32)
        });
        DescribeUserScramCredentialsResult::default()
            .with_user(text(name))
            .with_error_code(code)
            .with_error_message(message)
            .with_credential_infos(infos.collect())
    });
    DescribeUserScramCredentialsResponse::default().with_results(results.collect())
}

fn check_subject(name: &str, mechanism: i8) -> Result<Hash, ApiError> {
    if !(1..=NAME_BYTES_MAX).contains(&name.len()) {
        let rule = format!("A user's name has 1 to {NAME_BYTES_MAX} bytes.");
        return Err(ApiError::new(UnacceptableCredential, rule));
    }
    Hash::from_repr(mechanism)
        .ok_or_else(|| ApiError::new(UnsupportedSaslMechanism, "Unknown SCRAM mechanism."))
}

fn deletion(users: &Users, asked: &ScramCredentialDeletion) -> Result<Hash, ApiError> {
    let hash = check_subject(&asked.name, asked.mechanism)?;
    let exists = users.get(&asked.name).is_some_and(|user| user.credentials.contains_key(&hash));
    exists.then_some(hash).ok_or_else(unknown)
}

fn credential(asked: &ScramCredentialUpsertion) -> Result<Credential, ApiError> {
    let hash = check_subject(&asked.name, asked.mechanism)?;
    let iterations = asked.iterations.max(0) as u32;
    if !ITERATIONS.contains(&iterations) {
        let rule = format!("Iterations are from {} to {}.", ITERATIONS.start(), ITERATIONS.end());
        return Err(ApiError::new(UnacceptableCredential, rule));
    }
    if asked.salt.len() > SALT_BYTES_MAX || asked.salted_password.len() != hash.size_bytes() {
        let rule = "The salt is too long, or the salted password is not as long as its hash.";
        return Err(ApiError::new(UnacceptableCredential, rule));
    }
    Ok(Credential::of_salted(hash, &asked.salted_password, &asked.salt, iterations))
}

/// As in Kafka, a request may change one credential of each user.
pub async fn alter(
    broker: &Broker,
    caller: &Caller,
    request: AlterUserScramCredentialsRequest,
) -> AlterUserScramCredentialsResponse {
    let names = request.deletions.iter().map(|it| it.name.as_str());
    let names = names.chain(request.upsertions.iter().map(|it| it.name.as_str()));
    let twice = ApiError::new(DuplicateResource, "A request may change a user only once.");
    let mut faults: BTreeMap<_, _> =
        repeated(names.clone()).into_iter().map(|name| (name, twice.clone())).collect();
    let changed = async {
        check_size(names.clone().count())?;
        let (users, mut removed, mut put) =
            (broker.security.latest_access().await?.users, vec![], vec![]);
        for asked in &request.deletions {
            match deletion(&users, asked) {
                _ if faults.contains_key(&*asked.name) => {}
                Ok(hash) => removed.push((asked.name.to_string(), hash)),
                Err(problem) => _ = faults.insert(&asked.name, problem),
            }
        }
        for asked in &request.upsertions {
            match credential(asked) {
                _ if faults.contains_key(&*asked.name) => {}
                Ok(credential) => put.push((asked.name.to_string(), credential)),
                Err(problem) => _ = faults.insert(&asked.name, problem),
            }
        }
        let change = Change::Credentials { removed, put, decoy_key: random_word() };
        broker.security.change_access(&caller.principal, change).await
    };
    let changed = changed.await;
    let results = names.collect::<std::collections::BTreeSet<_>>().into_iter().map(|name| {
        let (code, message) = error_fields(&faults.remove(name).map_or(changed.clone(), Err));
        let result = AlterUserScramCredentialsResult::default().with_user(text(name));
        result.with_error_code(code).with_error_message(message)
    });
    AlterUserScramCredentialsResponse::default().with_results(results.collect())
}
