//! Bodies are drawn from the tables, so a table that differs from the crate's idea of a message
//! yields bytes that the crate does not decode and encode back to themselves.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use bytes::Bytes;
use fastrand::Rng;
use kafka_protocol::messages::{self, ApiKey};
use kafka_protocol::protocol;

use super::{Shape, known_tag, requests};
use crate::{ProtocolError, Request, SERVED, encode_request, wire};

const CASES: u64 = 40;
const MUTATIONS: usize = 25;
/// A tagged field may cost a whole B-tree node.
const ELEMENT_BYTES_MAX: usize = 512;
/// An error may capture a backtrace.
const ERROR_BYTES_MAX: usize = 16 << 10;

thread_local!(static ALLOCATED_BYTES: Cell<usize> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[allow(unsafe_code)]
// SAFETY: every call is passed on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED_BYTES.set(ALLOCATED_BYTES.get() + layout.size());
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn allocated_bytes<T>(work: impl FnOnce() -> T) -> (T, usize) {
    let before = ALLOCATED_BYTES.get();
    (work(), ALLOCATED_BYTES.get() - before)
}

/// Draws a random request.
struct RequestGenerator {
    random: Rng,
    version: i16,
    flexible: bool,
    elements: usize,
}

impl RequestGenerator {
    /// A frame without its length prefix, and how many elements it has.
    fn request(key: ApiKey, version: i16, seed: u64) -> (Bytes, usize) {
        let flexible = wire::is_flexible(key, version);
        let mut generator =
            RequestGenerator { random: Rng::with_seed(seed), version, flexible, elements: 0 };
        let mut out = [(key as i16).to_be_bytes(), version.to_be_bytes()].concat();
        out.extend(b"\0\0\0\x07\0\x02me");
        out.extend(flexible.then_some(0));
        generator.value(Shape::Struct(requests::fields(key).unwrap()), &mut out);
        (out.into(), generator.elements)
    }

    fn value(&mut self, shape: Shape, out: &mut Vec<u8>) {
        match shape {
            // Other values would not survive as booleans.
            Shape::Fixed(1) => out.push(self.random.u8(..2)),
            Shape::Fixed(size_bytes) => out.extend((0..size_bytes).map(|_| self.random.u8(..))),
            Shape::Prefixed(width_bytes) => {
                let length = self.random.choice([0, 1, 5, 130]).unwrap();
                wire::put_length(out, length, width_bytes, self.flexible);
                out.extend((0..length).map(|_| self.random.u8(b'a'..=b'z')));
            }
            Shape::Array(element) => self.array(*element, out),
            Shape::Rows(fields) => self.array(Shape::Struct(fields), out),
            Shape::Struct(fields) => {
                fields.iter().for_each(|&field| self.value(field, out));
                if self.flexible {
                    self.tags(fields, out);
                }
            }
            Shape::Optional(_) if self.random.bool() => out.push(0xff),
            Shape::Optional(inner) => {
                out.push(1);
                self.value(*inner, out);
            }
            Shape::Since(first, _) if self.version < first => {}
            Shape::Until(last, _) if self.version > last => {}
            Shape::Since(_, inner) | Shape::Until(_, inner) => self.value(*inner, out),
            Shape::Tagged(..) => {}
        }
    }

    fn array(&mut self, element: Shape, out: &mut Vec<u8>) {
        let length = self.random.usize(..4);
        self.elements += length;
        wire::put_length(out, length as i64, 4, self.flexible);
        (0..length).for_each(|_| self.value(element, out));
    }

    /// Low tags, so that one which the crate knows and the table lacks is found out.
    fn tags(&mut self, fields: &[Shape], out: &mut Vec<u8>) {
        let (mut count, mut tags) = (0, Vec::new());
        for tag in 0..4 {
            let mut content = Vec::new();
            if self.random.u8(..4) == 0 {
                self.value(known_tag(fields, tag).unwrap_or(Shape::Fixed(3)), &mut content);
            }
            if !content.is_empty() {
                count += 1;
                wire::put_varint(&mut tags, tag);
                wire::put_varint(&mut tags, content.len());
                tags.extend(content);
            }
        }
        self.elements += count;
        wire::put_varint(out, count);
        out.extend(tags);
    }
}

fn mangle(frame: &[u8], random: &mut Rng) -> Bytes {
    let mut frame = frame.to_vec();
    let false_lengths: [&[u8]; 6] = [
        b"\x7f\xff\xff\xff",
        b"\xff\xff\xff\xff\x0f",
        b"\0\0\x7f\xff",
        b"\xff\x7f",
        b"\0",
        b"\xff",
    ];
    for _ in 0..random.usize(1..4) {
        let start = random.usize(..=frame.len());
        let end = frame.len().min(start + random.usize(..5));
        match random.u8(..8) {
            0 => frame.truncate(start),
            1..4 => frame[start..end].fill_with(|| random.u8(..)),
            _ => drop(
                frame.splice(start..end, random.choice(false_lengths).unwrap().iter().copied()),
            ),
        }
    }
    frame.into()
}

fn check<T: protocol::Request + Default>() -> ApiKey {
    let served = SERVED.iter().find(|served| served.key as i16 == T::KEY).unwrap();
    let key = served.key;
    let versions = || (-1..100).filter(|&version| served.accepts(version));
    let max = if key == ApiKey::AddPartitionsToTxn { 3 } else { T::VERSIONS.max };
    let later = versions().filter(|version| *version > max);
    assert!(
        later.into_iter().all(|version| crate::share::known_version(key, version) == max),
        "{key:?}"
    );
    let versions = || versions().filter(|version| *version <= max);
    assert!(versions().eq(T::VERSIONS.min..=max), "{key:?}");

    for (version, seed) in versions().flat_map(|version| (0..CASES).map(move |n| (version, n))) {
        let case = format!("{key:?} version {version}, seed {seed}");
        let (frame, elements) = RequestGenerator::request(key, version, seed);
        let shared = frame.clone();
        let (request, parse_bytes) = allocated_bytes(|| Request::parse(shared).unwrap());
        assert_eq!(parse_bytes, 0, "{case}");
        let body: T = request.body(elements).expect(&case);
        assert_eq!(encode_request(&body, version, 7, "me").expect(&case)[4..], frame, "{case}");
        if let Some(elements_max) = elements.checked_sub(1) {
            let refusal = ProtocolError::TooManyElements { elements_max };
            assert_eq!(request.body::<T>(elements_max).err(), Some(refusal), "{case}");
        }

        let mut random = Rng::with_seed(seed);
        for _ in 0..MUTATIONS {
            let mangled = mangle(&frame, &mut random);
            let (_, bytes) = allocated_bytes(|| Request::parse(mangled)?.body::<T>(elements));
            assert!(bytes <= elements * ELEMENT_BYTES_MAX + ERROR_BYTES_MAX, "{case}: {bytes}");
        }
    }

    // Defaults hold the nulls that are never drawn.
    for version in versions() {
        let frame = encode_request(&T::default(), version, 7, "me").unwrap();
        assert!(Request::parse(frame.slice(4..)).unwrap().body::<T>(0).is_ok(), "{key:?}");
    }
    key
}

#[test]
fn every_served_version_matches_the_crate_and_survives_mangling() {
    macro_rules! check {
        ($($request:ident)*) => { [$(check::<messages::$request>()),*] };
    }
    let checked = check! {
        ProduceRequest FetchRequest ListOffsetsRequest MetadataRequest OffsetCommitRequest
        OffsetFetchRequest FindCoordinatorRequest JoinGroupRequest HeartbeatRequest
        LeaveGroupRequest SyncGroupRequest DescribeGroupsRequest ListGroupsRequest
        ApiVersionsRequest CreateTopicsRequest DeleteTopicsRequest DeleteRecordsRequest
        InitProducerIdRequest OffsetForLeaderEpochRequest AddPartitionsToTxnRequest
        AddOffsetsToTxnRequest EndTxnRequest TxnOffsetCommitRequest DescribeConfigsRequest AlterConfigsRequest
        DescribeLogDirsRequest CreatePartitionsRequest DeleteGroupsRequest ElectLeadersRequest
        IncrementalAlterConfigsRequest AlterPartitionReassignmentsRequest
        ListPartitionReassignmentsRequest OffsetDeleteRequest DescribeClusterRequest
        DescribeProducersRequest DescribeTransactionsRequest ListTransactionsRequest
        ConsumerGroupHeartbeatRequest ConsumerGroupDescribeRequest
        ListConfigResourcesRequest DescribeTopicPartitionsRequest
        SaslHandshakeRequest SaslAuthenticateRequest DescribeAclsRequest CreateAclsRequest
        DeleteAclsRequest DescribeClientQuotasRequest AlterClientQuotasRequest
        DescribeUserScramCredentialsRequest AlterUserScramCredentialsRequest
        ShareGroupHeartbeatRequest ShareGroupDescribeRequest ShareFetchRequest
        ShareAcknowledgeRequest DescribeShareGroupOffsetsRequest AlterShareGroupOffsetsRequest
        DeleteShareGroupOffsetsRequest
    };
    assert_eq!(
        Vec::from_iter(SERVED.iter().filter(|it| !checked.contains(&it.key))),
        [&SERVED[0]; 0]
    );
}

#[test]
fn a_known_tag_cannot_hide_bytes_from_the_walk() {
    let partition = messages::fetch_request::FetchPartition::default().with_high_watermark(0);
    let topic = messages::fetch_request::FetchTopic::default().with_partitions(vec![partition]);
    let fetch = messages::FetchRequest::default().with_topics(vec![topic]);
    let mut frame = encode_request(&fetch, 18, 7, "me").unwrap()[4..].to_vec();
    let tag = frame.windows(3).position(|bytes| bytes == [1, 1, 8]).unwrap();
    // The decoder would take these for the topic's tags and a huge array of forgotten topics.
    let hidden = *b"\0\xff\xff\xff\xff\x0f";
    frame[tag + 2] += hidden.len() as u8;
    frame.splice(tag + 11..tag + 11, hidden);
    let body = Request::parse(frame.into()).unwrap().body::<messages::FetchRequest>(100);
    assert_eq!(body, Err(ProtocolError::malformed("a tagged field has the wrong size")));
}
