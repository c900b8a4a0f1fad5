//! Fetch responses, written around their records so that those go to the socket uncopied.

use bytes::{BufMut, Bytes};
use kafka_protocol::messages::TopicName;
use uuid::Uuid;

use crate::{Responder, wire};

/// Records past this are left for the next fetch, which keeps a frame's length within 31 bits.
const RECORDS_BYTES_MAX: usize = 1 << 30;

/// Batches that lie end to end, wherever they are kept.
pub trait Payload {
    fn size_bytes(&self) -> usize;
}

impl Payload for Bytes {
    fn size_bytes(&self) -> usize {
        self.len()
    }
}

#[derive(Clone, Debug)]
pub struct Response<R> {
    pub throttle_time_ms: i32,
    pub error_code: i16,
    /// 0 if there is no fetch session.
    pub session_id: i32,
    pub topics: Vec<Topic<R>>,
}

#[derive(Clone, Debug)]
pub struct Topic<R> {
    /// Sent up to version 12.
    pub name: TopicName,
    /// Sent from version 13.
    pub id: Uuid,
    pub partitions: Vec<Partition<R>>,
}

#[derive(Clone, Debug)]
pub struct Partition<R> {
    pub index: i32,
    pub error_code: i16,
    pub high_watermark: i64,
    pub last_stable_offset: i64,
    pub log_start_offset: i64,
    /// The producer id and first offset of each aborted transaction, for a consumer that asks.
    pub aborted: Option<Vec<(i64, i64)>>,
    /// A broker id, or -1.
    pub preferred_read_replica: i32,
    pub records: Vec<R>,
}

impl<R> Partition<R> {
    pub fn refused(index: i32, error_code: i16) -> Partition<R> {
        Partition {
            index,
            error_code,
            high_watermark: -1,
            last_stable_offset: -1,
            log_start_offset: -1,
            aborted: Some(Vec::new()),
            preferred_read_replica: -1,
            records: Vec::new(),
        }
    }
}

/// A piece of a frame. A chunk is never empty.
#[derive(Clone, Debug)]
pub enum Chunk<R> {
    Bytes(Bytes),
    Records(R),
}

impl Responder {
    /// The whole frame, with its length prefix, in the order to send it.
    pub fn encode_fetch<R: Payload>(self, response: Response<R>) -> Vec<Chunk<R>> {
        let mut writer = Writer {
            version: self.version,
            flexible: wire::is_flexible(self.key, self.version),
            fields: Vec::with_capacity(256),
            records: Vec::new(),
            records_bytes: 0,
        };
        writer.response(self.correlation_id, response);
        writer.finish()
    }
}

struct Writer<R> {
    version: i16,
    flexible: bool,
    /// The frame without its records.
    fields: Vec<u8>,
    /// Each payload, with the position in `fields` where it belongs.
    records: Vec<(usize, R)>,
    records_bytes: usize,
}

impl<R: Payload> Writer<R> {
    fn response(&mut self, correlation_id: i32, response: Response<R>) {
        self.fields.put_bytes(0, wire::PREFIX_BYTES);
        self.fields.put_i32(correlation_id);
        self.no_tags();
        self.fields.put_i32(response.throttle_time_ms);
        if self.version >= 7 {
            self.fields.put_i16(response.error_code);
            self.fields.put_i32(response.session_id);
        }
        self.length(response.topics.len() as i64);
        response.topics.into_iter().for_each(|topic| self.topic(topic));
        self.no_tags();
    }

    fn topic(&mut self, topic: Topic<R>) {
        if self.version >= 13 {
            self.fields.put_slice(topic.id.as_bytes());
        } else {
            wire::put_length(&mut self.fields, topic.name.len() as i64, 2, self.flexible);
            self.fields.put_slice(topic.name.as_bytes());
        }
        self.length(topic.partitions.len() as i64);
        topic.partitions.into_iter().for_each(|partition| self.partition(partition));
        self.no_tags();
    }

    fn partition(&mut self, mut partition: Partition<R>) {
        self.fields.put_i32(partition.index);
        self.fields.put_i16(partition.error_code);
        self.fields.put_i64(partition.high_watermark);
        self.fields.put_i64(partition.last_stable_offset);
        if self.version >= 5 {
            self.fields.put_i64(partition.log_start_offset);
        }
        self.length(partition.aborted.as_ref().map_or(-1, |aborted| aborted.len() as i64));
        for (producer_id, first_offset) in partition.aborted.into_iter().flatten() {
            self.fields.put_i64(producer_id);
            self.fields.put_i64(first_offset);
            self.no_tags();
        }
        if self.version >= 11 {
            self.fields.put_i32(partition.preferred_read_replica);
        }

        let before_bytes = self.records_bytes;
        let mut fits = true;
        partition.records.retain(|payload| {
            fits &= payload.size_bytes() <= RECORDS_BYTES_MAX - self.records_bytes;
            self.records_bytes += if fits { payload.size_bytes() } else { 0 };
            fits && payload.size_bytes() > 0
        });
        self.length((self.records_bytes - before_bytes) as i64);
        let place = self.fields.len();
        self.records.extend(partition.records.into_iter().map(|payload| (place, payload)));
        self.no_tags();
    }

    fn length(&mut self, length: i64) {
        wire::put_length(&mut self.fields, length, 4, self.flexible);
    }

    fn no_tags(&mut self) {
        if self.flexible {
            self.fields.push(0);
        }
    }

    fn finish(mut self) -> Vec<Chunk<R>> {
        let length = self.fields.len() - wire::PREFIX_BYTES + self.records_bytes;
        (&mut self.fields[..]).put_i32(length as i32);
        let (mut fields, mut sent) = (Bytes::from(self.fields), 0);
        let mut chunks = Vec::with_capacity(2 * self.records.len() + 1);
        for (place, payload) in self.records {
            if place > sent {
                chunks.push(Chunk::Bytes(fields.split_to(place - sent)));
                sent = place;
            }
            chunks.push(Chunk::Records(payload));
        }
        if !fields.is_empty() {
            chunks.push(Chunk::Bytes(fields));
        }
        chunks
    }
}
