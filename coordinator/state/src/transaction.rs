//! What is stored of one transactional id, and the rules by which it changes.

use std::collections::BTreeSet;

use esker_types::{CommitId, PartitionId};
use kafka_protocol::ResponseError;
use serde::{Deserialize, Serialize};

use crate::require;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Producer {
    pub id: i64,
    pub epoch: i16,
}

impl Producer {
    /// No client is given this epoch. It is reserved for the marker that fences the epoch before
    /// it.
    pub const SPENT: i16 = i16::MAX;

    fn bumped(self) -> Producer {
        Producer { epoch: self.epoch.saturating_add(1), ..self }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Participant {
    Partition(PartitionId),
    Group(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TransactionPhase {
    Empty,
    Ongoing,
    /// `producer` is the one that the markers name.
    Ending {
        commits: bool,
        producer: Producer,
    },
    Ended {
        commits: bool,
    },
}

impl TransactionPhase {
    /// Kafka's name for the state.
    pub fn name(self) -> &'static str {
        match self {
            Self::Empty => "Empty",
            Self::Ongoing => "Ongoing",
            Self::Ending { commits: true, .. } => "PrepareCommit",
            Self::Ending { commits: false, .. } => "PrepareAbort",
            Self::Ended { commits: true } => "CompleteCommit",
            Self::Ended { commits: false } => "CompleteAbort",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transaction {
    pub producer: Producer,
    /// The producer's previous id and epoch, which it still uses if it has missed the last change
    /// of epoch.
    pub previous: Option<Producer>,
    pub timeout_ms: u64,
    pub serial: u64,
    pub progress: TransactionPhase,
    pub participants: BTreeSet<Participant>,
    pub catalog_version: u64,
    /// When the last transaction began, or -1.
    pub begun_wall_ms: i64,
    pub changed_wall_ms: i64,
    /// Set while the markers of a commit are being written. It needs feature level 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub commit: Option<CommitId>,
}

impl Transaction {
    pub fn new(producer: Producer, timeout_ms: u64) -> Self {
        Self {
            producer,
            previous: None,
            timeout_ms,
            serial: 0,
            progress: TransactionPhase::Empty,
            participants: BTreeSet::new(),
            catalog_version: 0,
            begun_wall_ms: -1,
            changed_wall_ms: 0,
            commit: None,
        }
    }

    pub fn marker(&self) -> Option<TransactionMarker> {
        let TransactionPhase::Ending { commits, producer } = self.progress else { return None };
        Some(TransactionMarker { producer, serial: self.serial, commits, commit: self.commit })
    }

    pub fn ending(&self, id: &str) -> Option<Ending> {
        Some(Ending {
            marker: self.marker()?,
            id: id.to_owned(),
            participants: self.participants.iter().cloned().collect(),
            catalog_version: self.catalog_version,
        })
    }

    pub fn active_producer_id(&self) -> Option<i64> {
        match self.progress {
            TransactionPhase::Ongoing => Some(self.producer.id),
            _ => self.marker().map(|marker| marker.producer.id),
        }
    }

    /// Begins the next transaction, unless one is under way.
    pub fn enlist(&mut self, participants: Vec<Participant>, catalog_version: u64, wall_ms: i64) {
        if self.progress != TransactionPhase::Ongoing {
            self.progress = TransactionPhase::Ongoing;
            self.serial = self.serial.saturating_add(1);
            self.begun_wall_ms = wall_ms;
        }
        self.participants.extend(participants);
        self.catalog_version = self.catalog_version.max(catalog_version);
    }

    pub fn check_writer(&self, producer: Producer) -> Result<(), ResponseError> {
        self.check_producer(producer)?;
        require(self.marker().is_none(), ResponseError::ConcurrentTransactions)
    }

    fn check_producer(&self, producer: Producer) -> Result<(), ResponseError> {
        require(producer.id == self.producer.id, ResponseError::InvalidProducerIdMapping)?;
        let is_current = producer.epoch == self.producer.epoch && producer.epoch != Producer::SPENT;
        require(is_current, ResponseError::ProducerFenced)
    }

    /// Starts a new epoch. If a transaction is ongoing, this aborts it instead, and must be called
    /// again afterwards.
    pub fn init(
        &mut self,
        known: Option<Producer>,
        timeout_ms: u64,
        spare_id: i64,
    ) -> Result<(), ResponseError> {
        let is_repeat = known.is_some() && known == self.previous;
        let is_current = is_repeat || known.is_none_or(|it| it == self.producer);
        require(is_current, ResponseError::ProducerFenced)?;
        require(self.marker().is_none(), ResponseError::ConcurrentTransactions)?;
        match self.progress {
            TransactionPhase::Ongoing if is_repeat => return Ok(()),
            TransactionPhase::Ongoing => {
                self.fence(known);
                return Ok(());
            }
            _ if is_repeat => {}
            _ => {
                self.producer = self.producer.bumped();
                self.previous = known;
            }
        }
        self.progress = TransactionPhase::Empty;
        self.timeout_ms = timeout_ms;
        self.begun_wall_ms = -1;
        self.renew_if_spent(Some(spare_id));
        Ok(())
    }

    /// Aborts in the next epoch, so that no partition accepts another write from the current epoch.
    pub fn fence(&mut self, previous: Option<Producer>) {
        self.producer = self.producer.bumped();
        self.previous = previous;
        self.progress = TransactionPhase::Ending { commits: false, producer: self.producer };
    }

    pub fn end(
        &mut self,
        producer: Producer,
        commits: bool,
        bumps: bool,
    ) -> Result<(), ResponseError> {
        let decided = match self.progress {
            TransactionPhase::Ending { commits, .. } | TransactionPhase::Ended { commits } => {
                Some(commits)
            }
            TransactionPhase::Empty | TransactionPhase::Ongoing => None,
        };
        // When each transaction bumps the epoch, a repeated request is recognised by its old epoch.
        if !(bumps && decided.is_some() && Some(producer) == self.previous) {
            self.check_producer(producer)?;
            if bumps {
                return self.end_epoch(commits);
            }
            if self.progress == TransactionPhase::Ongoing {
                self.progress = TransactionPhase::Ending { commits, producer };
                self.previous = None;
                return Ok(());
            }
        }
        require(decided == Some(commits), ResponseError::InvalidTxnState)
    }

    /// A producer that does not know whether its writes have landed may always abort.
    fn end_epoch(&mut self, commits: bool) -> Result<(), ResponseError> {
        require(self.marker().is_none(), ResponseError::ConcurrentTransactions)?;
        let is_ongoing = self.progress == TransactionPhase::Ongoing;
        require(is_ongoing || !commits, ResponseError::InvalidTxnState)?;
        self.previous = Some(self.producer);
        self.producer = self.producer.bumped();
        self.progress = match is_ongoing {
            true => TransactionPhase::Ending { commits, producer: self.producer },
            false => TransactionPhase::Ended { commits },
        };
        Ok(())
    }

    pub fn renew_if_spent(&mut self, spare_id: Option<i64>) {
        if let Some(id) = spare_id.filter(|_| self.producer.epoch == Producer::SPENT) {
            self.producer = Producer { id, epoch: 0 };
        }
    }
}

/// How one transaction ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TransactionMarker {
    pub producer: Producer,
    pub serial: u64,
    pub commits: bool,
    #[serde(default)]
    pub commit: Option<CommitId>,
}

/// A transaction's marker, and the participants that must get it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ending {
    pub id: String,
    pub marker: TransactionMarker,
    pub participants: Vec<Participant>,
    /// A partition that is missing from the catalog at this version or later has been deleted, and
    /// needs no marker.
    pub catalog_version: u64,
}
