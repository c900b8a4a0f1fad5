//! A worker that POSTs a queue's records to a webhook, signed as the Standard Webhooks specification says.
//!
//! It connects only to addresses that it has checked, uses no proxy, and follows no redirect. While the
//! destination is not allowed it takes no record, so none loses a try.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Buf;
use esker_access::Operation::Read;
use esker_access::ResourceType::Topic;
use esker_access::scram::Hash;
use esker_api_types::queue::Delivery;
use esker_cluster::error_chain;
use esker_coordinator::queues::{Disposition, Holder, RecordOutcome, Settlement};
use esker_metadata::settings::{PUSH_OWNER, QueueSettings};
use esker_partition::partitions_of;
use esker_security::Principal;
use esker_types::NodeOption::PushAllow;
use esker_types::PartitionId;
use reqwest::{Client, RequestBuilder, redirect};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use url::Url;

use crate::coordinators::Coordinators;
use crate::push_allow::{self, Destination};
use crate::queues::delivery::{ANSWER_BYTES_MAX, AcquireRequest, Acquired, deliver};
use crate::queues::request_ids;
use crate::queues::requests::{note, try_settle};

/// How often the destination is looked up and checked.
const CHECK_INTERVAL: Duration = Duration::from_secs(10);
const WAIT: Duration = Duration::from_secs(1);
/// A lease outlasts its request by this much.
const MARGIN_MS: i64 = 10_000;

/// A client that can reach only these addresses of this URL.
struct WebhookClient {
    url: String,
    addresses: Vec<SocketAddr>,
    client: Client,
    checked: Instant,
}

/// Ends once the queue has no webhook, and its last requests are answered.
pub async fn run(coordinators: Arc<Coordinators>, queue: String) {
    let (mut webhook, mut requests) = (None::<WebhookClient>, JoinSet::new());
    while let settings = coordinators.cluster.catalog().queue_settings(&queue)
        && let Some(url) = &settings.push_url
    {
        while requests.try_join_next().is_some() {}
        let room = settings.push_concurrency - requests.len() as i64;
        if room <= 0 {
            requests.join_next().await;
            continue;
        }
        webhook = refresh(&coordinators, &queue, &settings, url, webhook).await;
        let acquire = AcquireRequest {
            request: request_ids::new_id(&coordinators.cluster),
            queue: queue.clone(),
            worker: "push".into(),
            partitions: partitions_of(&coordinators.cluster.catalog(), &settings.topics).collect(),
            is_kafka_worker: false,
            count: room,
            size_bytes_max: ANSWER_BYTES_MAX,
            wait: WAIT,
            lease_ms: Some(settings.push_timeout_ms + MARGIN_MS),
        };
        let acquisitions =
            if webhook.is_some() { deliver(&coordinators, acquire).await.ok() } else { None };
        let Some((webhook, acquisitions)) = webhook.as_ref().zip(acquisitions) else {
            sleep(WAIT).await;
            continue;
        };
        for acquired in acquisitions {
            // The webhook's owner may have lost the right during the wait.
            if check_owner(&coordinators, &coordinators.cluster.catalog().queue_settings(&queue))
                .is_err()
            {
                try_settle(&coordinators, &queue, acquired.return_all(Holder::Lease).collect())
                    .await;
                continue;
            }
            post_records(&coordinators, &queue, &settings, webhook, &acquired, &mut requests);
        }
    }
    requests.join_all().await;
    note(&coordinators, &queue, "push", None).await;
}

/// Checks the owner's rights, and checks the destination again if that is due. Returns no client if
/// either check fails, and notes the cause on the queue.
async fn refresh(
    coordinators: &Arc<Coordinators>,
    queue: &str,
    settings: &QueueSettings,
    url: &str,
    old: Option<WebhookClient>,
) -> Option<WebhookClient> {
    let is_due =
        old.as_ref().is_none_or(|it| it.url != url || it.checked.elapsed() > CHECK_INTERVAL);
    let opened = match check_owner(coordinators, settings) {
        Ok(()) if !is_due => return old,
        Ok(()) => open(&coordinators.config.push_allow, url, old).await,
        Err(cause) => Err(cause),
    };
    let problem = opened.as_ref().err().map(|it| format!("nothing is pushed: {it}"));
    note(coordinators, queue, "push", problem).await;
    opened.ok()
}

/// Starts one task for each record, which posts the record and then settles it.
fn post_records(
    coordinators: &Arc<Coordinators>,
    queue: &str,
    settings: &QueueSettings,
    webhook: &WebhookClient,
    acquired: &Acquired,
    requests: &mut JoinSet<()>,
) {
    let partition = acquired.partition;
    let leases = acquired.found().flat_map(|(offsets, span)| offsets.map(|it| (it, span.serial())));
    let deliveries = acquired.deliveries(coordinators, false).into_iter().flatten();
    for (delivery, (offset, serial)) in deliveries.zip(leases) {
        let id = message_id(queue, partition, offset);
        let now = coordinators.cluster.clock.likeliest_ms() / 1000;
        let request = signed(webhook.client.post(&webhook.url), settings, &id, now, &delivery);
        let (coordinators, queue) = (coordinators.clone(), queue.to_owned());
        requests.spawn(async move {
            let (by, disposition) = (Holder::Lease(serial), send(request).await);
            let settlement = Settlement { partition, offsets: offset..offset + 1, by, disposition };
            try_settle(&coordinators, &queue, vec![settlement]).await;
        });
    }
}

/// Whoever set the webhook may have left, or have lost the right to its records.
fn check_owner(coordinators: &Coordinators, settings: &QueueSettings) -> Result<(), String> {
    let may_read = |owner: Principal| {
        let acls = &coordinators.cluster.catalog().access.acls;
        !owner.is_restricted
            || settings.topics.iter().all(|it| acls.allows(&owner.actor, Read, Topic, it))
    };
    let owner = &settings.push_owner;
    (owner.is_empty() || coordinators.security.recall(owner).is_some_and(may_read))
        .then_some(())
        .ok_or_else(|| {
            format!("its {PUSH_OWNER} may no longer read its topics: unset that to take it over")
        })
}

/// The id is the same for every try and differs between queues, because a receiver drops repeats of
/// an id.
fn message_id(queue: &str, PartitionId { topic, index }: PartitionId, offset: i64) -> String {
    let queue = digest(&SHA256, queue.as_bytes()).as_ref().get_u64();
    format!("{queue:016x}-{}-{index}-{offset}", topic.0.simple())
}

async fn open(
    allowed: &[Destination],
    text: &str,
    old: Option<WebhookClient>,
) -> Result<WebhookClient, String> {
    let url = Url::parse(text).map_err(|error| format!("queue.push.url is faulty: {error}"))?;
    let (host, port) =
        (url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or(0));
    let refusal =
        || format!("{host}:{port} is not on the {PushAllow} list of the node that would call it");
    push_allow::might_allow(allowed, host, port).then_some(()).ok_or_else(refusal)?;
    let found =
        timeout(CHECK_INTERVAL, tokio::net::lookup_host((host.trim_matches(['[', ']']), port)))
            .await;
    let mut addresses: Vec<_> = found.into_iter().flatten().flatten().collect();
    addresses.sort();
    // Both failures get the same error, so that it reveals nothing about the names in the node's
    // network.
    let ips: Vec<_> = addresses.iter().map(SocketAddr::ip).collect();
    push_allow::allows(allowed, host, port, &ips)
        .then_some(())
        .ok_or_else(|| refusal() + ", or does not resolve")?;
    let client = match old.filter(|old| old.url == text && old.addresses == addresses) {
        Some(old) => old.client,
        None => {
            let client = Client::builder().no_proxy().redirect(redirect::Policy::none());
            client
                .resolve_to_addrs(host, &addresses)
                .build()
                .map_err(|error| error_chain(&error))?
        }
    };
    Ok(WebhookClient { url: text.to_owned(), addresses, client, checked: Instant::now() })
}

fn signed(
    request: RequestBuilder,
    settings: &QueueSettings,
    id: &str,
    now: i64,
    delivery: &Delivery,
) -> RequestBuilder {
    let Delivery { topic, tries, record, .. } = delivery;
    let body = serde_json::json!({"topic": topic, "tries": tries, "record": record}).to_string();
    let encoded =
        settings.push_secret.strip_prefix("whsec_").and_then(|it| BASE64_STANDARD.decode(it).ok());
    let key = encoded.as_deref().unwrap_or(settings.push_secret.as_bytes());
    let signature = Hash::Sha256.sign(key, format!("{id}.{now}.{body}").as_bytes());
    request
        .timeout(Duration::from_millis(settings.push_timeout_ms as u64))
        .header("content-type", "application/json")
        .header("webhook-id", id)
        .header("webhook-timestamp", now)
        .header("webhook-signature", format!("v1,{}", BASE64_STANDARD.encode(signature)))
        .body(body)
}

async fn send(request: RequestBuilder) -> Disposition {
    let error = match request.send().await {
        Ok(response) if response.status().is_success() => {
            return Disposition::Close(Some(RecordOutcome::Accepted));
        }
        Ok(response) => format!("the webhook answered {}", response.status()),
        Err(error) if error.is_timeout() => "the webhook did not answer in time".to_owned(),
        Err(error) => error_chain(&error.without_url()),
    };
    Disposition::Release { error: error.into(), delay_ms: None }
}
