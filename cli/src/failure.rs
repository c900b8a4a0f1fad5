//! How a command that failed ends: one sentence with the cause and the fix, and an exit code.

use std::io::Write;
use std::process::ExitCode;

use esker_client::Error;
use kafka_protocol::ResponseError;

use crate::output::PipeClosed;
use crate::signals::Interrupted;

pub fn report(error: &anyhow::Error) -> ExitCode {
    if error.is::<PipeClosed>() {
        return ExitCode::SUCCESS;
    }
    if let Some(interrupted) = error.downcast_ref::<Interrupted>() {
        return interrupted.exit_code();
    }
    let fix = error.downcast_ref().and_then(fix).map(|fix| format!("; {fix}"));
    let _ = writeln!(std::io::stderr(), "esker: {error:#}{}", fix.unwrap_or_default());
    ExitCode::FAILURE
}

fn fix(error: &Error) -> Option<&'static str> {
    Some(match error {
        Error::Unreachable { .. } => {
            "start a node with `esker serve`, or give a running one's host:port as --bootstrap"
        }
        Error::NotKafka { .. } => {
            "check that --bootstrap is a node's --listen address, and give --tls-ca if it speaks TLS"
        }
        Error::Tls { .. } => "check --tls-ca, and --tls-client-cert if the node asks for one",
        Error::NeedsLogin { .. } => "give --sasl-user, --sasl-token-file or --command-config",
        Error::Disconnected { .. } | Error::TimedOut { .. } => {
            "check that the node is well, and that --bootstrap is its --listen address"
        }
        Error::UnknownTopic(_) => "`esker topic list` shows those there are",
        Error::UnknownPartition { .. } => "`esker topic describe` shows those it has",
        Error::Kafka { code, .. } => match code {
            ResponseError::TopicAlreadyExists => "change it with `esker topic alter`",
            ResponseError::MessageTooLarge | ResponseError::RecordListTooLarge => {
                "raise the topic's limit with `esker topic alter --set max.message.bytes=N`"
            }
            ResponseError::InvalidTopicException => {
                "a topic's name is up to 249 letters, digits, dots, dashes and underscores, and \
                 is not that of an internal topic"
            }
            ResponseError::InconsistentGroupProtocol => {
                "the group's members do not use the range assignor, so choose another group"
            }
            ResponseError::TopicAuthorizationFailed
            | ResponseError::GroupAuthorizationFailed
            | ResponseError::TransactionalIdAuthorizationFailed
            | ResponseError::ClusterAuthorizationFailed => {
                "an administrator can allow it with `esker acl`"
            }
            code if code.is_retriable() => "`esker cluster status` shows which nodes are down",
            _ => return None,
        },
        _ => return None,
    })
}
