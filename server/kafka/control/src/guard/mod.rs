//! The permission that each API needs, as Apache Kafka has it. A request can be decoded for its
//! handler only through [`Guarded`], so no API can be served without naming one.
//!
//! A guard takes out of the request what the caller may not ask. The handler serves the rest, and
//! knows nothing of ACLs. The guard then adds its refusals to the answer, and takes out of it what
//! the caller may not see.

mod cluster;
mod groups;
mod records;
mod shares;
mod topics;
mod transactions;

use std::ops::Deref;

use esker_cluster::Cluster;
use esker_coordinator::{Request as GroupRequest, Response as GroupResponse};
use esker_security::{Authorizer, Subject};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::ApiKey;
use kafka_protocol::protocol::Request;

use crate::broker::Broker;
use crate::session::Caller;

/// The authorizer, and the version of the request that is being checked.
pub struct Check<'a> {
    pub cluster: &'a Cluster,
    pub authorizer: Authorizer,
    pub version: i16,
}

impl Check<'_> {
    /// Returns `None` if the node allows every caller everything.
    pub fn of<'a>(broker: &'a Broker, caller: &Caller, key: ApiKey) -> Option<Check<'a>> {
        let Broker { cluster, security, .. } = broker;
        security.controls_access.then(|| Check {
            cluster,
            authorizer: Authorizer::new(
                security.clone(),
                caller.principal.clone(),
                Subject::Api(key),
            ),
            version: caller.version,
        })
    }
}

impl Deref for Check<'_> {
    type Target = Authorizer;

    fn deref(&self) -> &Authorizer {
        &self.authorizer
    }
}

pub type Amendment<A> = Option<Box<dyn FnOnce(&mut A) + Send>>;
/// What to do to the handler's answer, or the answer to give in its place.
pub type Authorization<A> = Result<Amendment<A>, A>;

pub trait Guarded<A = <Self as Request>::Response>: Request {
    fn guard(&mut self, check: &Check) -> Authorization<A>;
}

pub type CheckResult = Result<(), ResponseError>;

/// Runs `handler` unless the request is refused, and amends its answer.
pub async fn ruled<A>(ruling: Authorization<A>, handler: impl Future<Output = A>) -> A {
    match ruling {
        Ok(amendment) => {
            let mut answer = handler.await;
            amendment.into_iter().for_each(|amend| amend(&mut answer));
            answer
        }
        Err(refusal) => refusal,
    }
}

/// Guards a request that passes or fails as a whole.
pub fn whole<A>(allowed: CheckResult, refusal: impl FnOnce(i16) -> A) -> Authorization<A> {
    allowed.map(|()| None).map_err(|error| refusal(error.code()))
}

/// Like [`whole`], for a request that a shard serves.
pub fn whole_at_shard<T>(
    request: &T,
    check: &Check,
    allowed: CheckResult,
) -> Authorization<T::Response>
where
    T: Request<Response: TryFrom<GroupResponse>> + Clone + Into<GroupRequest>,
{
    allowed
        .map(|()| None)
        .map_err(|error| crate::api::groups::refusal(request.clone(), check.version, error))
}

/// Removes the items that fail the check, and builds a response row from each item and its error
/// code.
pub fn withhold<I, R>(
    items: &mut Vec<I>,
    check: impl Fn(&I) -> CheckResult,
    row: impl Fn(&I, i16) -> R,
) -> Vec<R> {
    let mut rows = Vec::new();
    items.retain(|item| check(item).map_err(|error| rows.push(row(item, error.code()))).is_ok());
    rows
}

pub fn amend<A>(amendment: impl FnOnce(&mut A) + Send + 'static) -> Authorization<A> {
    Ok(Some(Box::new(amendment)))
}

pub fn append<A: 'static, R: Send + 'static>(
    rows: Vec<R>,
    to: fn(&mut A) -> &mut Vec<R>,
) -> Authorization<A> {
    if rows.is_empty() { Ok(None) } else { amend(move |answer| to(answer).extend(rows)) }
}
