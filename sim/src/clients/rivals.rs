//! Two transactions and a plain commit that write one group's offset of one partition, in turn.
//! Whichever way the transactions end, the last write that commits must stand.

use std::collections::BTreeSet;

use esker_client::text;
use esker_protocol::message;
use kafka_protocol::ResponseError::{self, *};
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    EndTxnRequest, InitProducerIdRequest, OffsetCommitRequest, OffsetFetchRequest,
    TxnOffsetCommitRequest,
};

use super::{Client, retry};
use crate::rare::Rare;
use crate::rng;
use crate::trace::{note, reach};

const GROUP: &str = "rivals";
const TRANSACTIONAL_IDS: [&str; 2] = ["rival-a", "rival-b"];

/// A transaction is named by its index in [`TRANSACTIONAL_IDS`].
#[derive(Clone, Copy, Debug)]
enum Request {
    Init(usize),
    /// In a transaction, or plainly.
    Write(Option<usize>, i64),
    End(usize, bool),
}

struct Rivals {
    client: Client,
    /// The id and the epoch of each.
    producers: [(i64, i16); 2],
    /// Each write has an offset of its own.
    last_offset: i64,
    /// An attempt to write each of these has had no answer, and may arrive after any later write.
    unanswered: BTreeSet<i64>,
}

impl Client {
    pub async fn stage_rival_offsets(self) {
        let mut rivals = Rivals {
            client: self,
            producers: Default::default(),
            last_offset: 0,
            unanswered: BTreeSet::new(),
        };
        while rivals.client.rest(1).await {
            rivals.run_until_fenced().await;
        }
    }
}

impl Rivals {
    async fn run_until_fenced(&mut self) -> Option<()> {
        self.persist(Request::Init(0)).await?;
        self.persist(Request::Init(1)).await?;
        while self.client.rest(2).await {
            self.round().await?;
        }
        Some(())
    }

    async fn round(&mut self) -> Option<()> {
        let commits = [true, rng::chance(80)];
        let mut writers = vec![Some(0), Some(1)];
        writers.extend(rng::chance(40).then(|| rng::pick(&[None, None, Some(0)])));
        let mut expected = 0;
        for writer in rng::shuffled(writers) {
            self.last_offset += 1;
            self.persist(Request::Write(writer, self.last_offset)).await?;
            if writer.is_none_or(|index| commits[index]) {
                expected = self.last_offset;
            }
            self.client.rest(1).await;
        }
        for index in rng::shuffled(vec![0, 1]) {
            self.persist(Request::End(index, commits[index])).await?;
        }
        let offset = retry!(self.stable_offset());
        assert!(
            offset == expected || self.unanswered.contains(&offset),
            "offset {expected} was the last in the log, and the group has offset {offset}"
        );
        reach(Rare::RivalOffsetsCommitted);
        Some(())
    }

    async fn back_off(&mut self) {
        self.client.back_off().await;
    }

    /// Repeats a request until it succeeds, or until its transaction has timed out.
    async fn persist(&mut self, request: Request) -> Option<()> {
        loop {
            let answer = self.send(request).await.map(ResponseError::try_from_code);
            note!("node {} answers {request:?} of the rivals with {answer:?}", self.client.peer());
            match (answer, request) {
                (Some(None), _) => return Some(()),
                (Some(Some(ProducerFenced | InvalidProducerEpoch | InvalidTxnState)), _) => {
                    return None;
                }
                (Some(Some(ConcurrentTransactions)), _) => {}
                (Some(Some(error)), _) => _ = self.client.check("a rival", error.code()),
                (None, _) => {}
            }
            self.back_off().await;
        }
    }

    async fn dial(&mut self, key: &str) -> Option<()> {
        self.client.link = None;
        self.client.dial_coordinator(key).await
    }

    /// Gives the error code.
    async fn send(&mut self, request: Request) -> Option<i16> {
        match request {
            Request::Init(index) => {
                self.dial(TRANSACTIONAL_IDS[index]).await?;
                let request = message!(InitProducerIdRequest {
                    transactional_id: (Some(text(TRANSACTIONAL_IDS[index]))),
                    transaction_timeout_ms: 60_000
                });
                let granted = self.client.call(request).await?;
                self.producers[index] = (granted.producer_id.0, granted.producer_epoch);
                Some(granted.error_code)
            }
            Request::Write(writer, offset) => {
                self.dial(GROUP).await?;
                let code = match writer {
                    Some(index) => self.stage(index, offset).await,
                    None => self.commit(offset).await,
                };
                if code.is_none() {
                    self.unanswered.insert(offset);
                }
                code
            }
            Request::End(index, commits) => {
                self.dial(TRANSACTIONAL_IDS[index]).await?;
                let (id, epoch) = self.producers[index];
                let request = message!(EndTxnRequest {
                    transactional_id: (text(TRANSACTIONAL_IDS[index])),
                    producer_id: (id.into()),
                    producer_epoch: (epoch),
                    committed: (commits)
                });
                let ended = self.client.call_at(5, request).await?;
                if ended.error_code == 0 {
                    self.producers[index].1 = ended.producer_epoch;
                }
                Some(ended.error_code)
            }
        }
    }

    async fn stage(&mut self, index: usize, offset: i64) -> Option<i16> {
        let ((id, epoch), (topic, partition)) = (self.producers[index], self.client.partition());
        let request = message!(TxnOffsetCommitRequest {
            transactional_id: (text(TRANSACTIONAL_IDS[index])),
            group_id: (text(GROUP)),
            producer_id: (id.into()),
            producer_epoch: (epoch),
            topics: [TxnOffsetCommitRequestTopic {
                name: (text(&topic)),
                partitions: [TxnOffsetCommitRequestPartition {
                    partition_index: (partition),
                    committed_offset: (offset)
                }]
            }]
        });
        Some(self.client.call_at(5, request).await?.topics[0].partitions[0].error_code)
    }

    async fn commit(&mut self, offset: i64) -> Option<i16> {
        let (topic, partition) = self.client.partition();
        let request = message!(OffsetCommitRequest {
            group_id: (text(GROUP)),
            topics: [OffsetCommitRequestTopic {
                name: (text(&topic)),
                partitions: [OffsetCommitRequestPartition {
                    partition_index: (partition),
                    committed_offset: (offset)
                }]
            }]
        });
        Some(self.client.call(request).await?.topics[0].partitions[0].error_code)
    }

    async fn stable_offset(&mut self) -> Option<i64> {
        self.dial(GROUP).await?;
        let (topic, partition) = self.client.partition();
        let asked = message!(OffsetFetchRequestTopic {
            name: (text(&topic)),
            partition_indexes: (vec![partition])
        });
        let request = message!(OffsetFetchRequest {
            group_id: (text(GROUP)),
            require_stable: true,
            topics: (Some(vec![asked]))
        });
        let response = self.client.call_at(7, request).await?;
        self.client.check("OffsetFetch", response.error_code)?;
        let answer = &response.topics[0].partitions[0];
        self.client.check("OffsetFetch", answer.error_code).map(|()| answer.committed_offset)
    }
}
