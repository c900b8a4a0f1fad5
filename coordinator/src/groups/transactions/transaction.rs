//! What is stored of one transactional id, and the rules by which it changes.

use std::collections::BTreeSet;

use esker_segment::PartitionId;
use kafka_protocol::ResponseError;
use serde::{Deserialize, Serialize};

use super::{Ending, Marker};
use crate::groups::require;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Producer {
    pub id: i64,
    pub epoch: i16,
}

impl Producer {
    /// No client is given this epoch. It is kept for the marker that fences the one before.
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
pub enum Progress {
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

impl Progress {
    /// Kafka's name for it.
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
    /// Who the producer still thinks it is, if it has missed the last change of epoch.
    pub previous: Option<Producer>,
    pub timeout_ms: u64,
    pub serial: u64,
    pub progress: Progress,
    pub participants: BTreeSet<Participant>,
    pub catalog_version: u64,
    /// Of the last transaction, or -1.
    pub begun_wall_ms: i64,
    pub changed_wall_ms: i64,
}

impl Transaction {
    pub(super) fn new(producer: Producer, timeout_ms: u64) -> Self {
        Self {
            producer,
            previous: None,
            timeout_ms,
            serial: 0,
            progress: Progress::Empty,
            participants: BTreeSet::new(),
            catalog_version: 0,
            begun_wall_ms: -1,
            changed_wall_ms: 0,
        }
    }

    pub(super) fn marker(&self) -> Option<Marker> {
        let Progress::Ending { commits, producer } = self.progress else { return None };
        Some(Marker { producer, serial: self.serial, commits })
    }

    pub(in crate::groups) fn ending(&self, id: &str) -> Option<Ending> {
        Some(Ending {
            marker: self.marker()?,
            id: id.to_owned(),
            participants: self.participants.iter().cloned().collect(),
            catalog_version: self.catalog_version,
        })
    }

    pub(super) fn active_producer_id(&self) -> Option<i64> {
        match self.progress {
            Progress::Ongoing => Some(self.producer.id),
            _ => self.marker().map(|marker| marker.producer.id),
        }
    }

    /// Begins the next transaction, unless one is under way.
    pub(in crate::groups) fn enlist(
        &mut self,
        participants: Vec<Participant>,
        catalog_version: u64,
        wall_ms: i64,
    ) {
        if std::mem::replace(&mut self.progress, Progress::Ongoing) != Progress::Ongoing {
            (self.serial, self.begun_wall_ms) = (self.serial.saturating_add(1), wall_ms);
        }
        self.participants.extend(participants);
        self.catalog_version = self.catalog_version.max(catalog_version);
    }

    pub(super) fn check_writer(&self, producer: Producer) -> Result<(), ResponseError> {
        self.check_producer(producer)?;
        require(self.marker().is_none(), ResponseError::ConcurrentTransactions)
    }

    fn check_producer(&self, producer: Producer) -> Result<(), ResponseError> {
        require(producer.id == self.producer.id, ResponseError::InvalidProducerIdMapping)?;
        let is_current = producer.epoch == self.producer.epoch && producer.epoch != Producer::SPENT;
        require(is_current, ResponseError::ProducerFenced)
    }

    /// Starts a new epoch, or first aborts what is under way, and must then be called again.
    pub(super) fn init(
        &mut self,
        known: Option<Producer>,
        timeout_ms: u64,
        spare_id: i64,
    ) -> Result<(), ResponseError> {
        let is_repeat = known.is_some() && known == self.previous;
        let is_rightful = is_repeat || known.is_none_or(|it| it == self.producer);
        require(is_rightful, ResponseError::ProducerFenced)?;
        require(self.marker().is_none(), ResponseError::ConcurrentTransactions)?;
        match self.progress {
            Progress::Ongoing if is_repeat => return Ok(()),
            Progress::Ongoing => {
                self.fence(known);
                return Ok(());
            }
            _ if is_repeat => {}
            _ => (self.producer, self.previous) = (self.producer.bumped(), known),
        }
        (self.progress, self.timeout_ms, self.begun_wall_ms) = (Progress::Empty, timeout_ms, -1);
        self.renew_if_spent(Some(spare_id));
        Ok(())
    }

    /// Aborts in the next epoch, so that no partition takes another write from this one.
    pub(super) fn fence(&mut self, heir: Option<Producer>) {
        (self.producer, self.previous) = (self.producer.bumped(), heir);
        self.progress = Progress::Ending { commits: false, producer: self.producer };
    }

    pub(super) fn end(
        &mut self,
        producer: Producer,
        commits: bool,
        bumps: bool,
    ) -> Result<(), ResponseError> {
        let decided = match self.progress {
            Progress::Ending { commits, .. } | Progress::Ended { commits } => Some(commits),
            Progress::Empty | Progress::Ongoing => None,
        };
        // With a new epoch for each transaction, a repeat is known by its epoch.
        if !(bumps && decided.is_some() && Some(producer) == self.previous) {
            self.check_producer(producer)?;
            if bumps {
                return self.end_epoch(commits);
            }
            if self.progress == Progress::Ongoing {
                (self.progress, self.previous) = (Progress::Ending { commits, producer }, None);
                return Ok(());
            }
        }
        require(decided == Some(commits), ResponseError::InvalidTxnState)
    }

    /// A producer that does not know whether its writes have landed may always abort.
    fn end_epoch(&mut self, commits: bool) -> Result<(), ResponseError> {
        require(self.marker().is_none(), ResponseError::ConcurrentTransactions)?;
        let is_ongoing = self.progress == Progress::Ongoing;
        require(is_ongoing || !commits, ResponseError::InvalidTxnState)?;
        (self.producer, self.previous) = (self.producer.bumped(), Some(self.producer));
        self.progress = match is_ongoing {
            true => Progress::Ending { commits, producer: self.producer },
            false => Progress::Ended { commits },
        };
        Ok(())
    }

    pub(super) fn renew_if_spent(&mut self, spare_id: Option<i64>) {
        if let Some(id) = spare_id.filter(|_| self.producer.epoch == Producer::SPENT) {
            self.producer = Producer { id, epoch: 0 };
        }
    }
}
