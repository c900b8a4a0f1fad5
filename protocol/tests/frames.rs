//! Whole frames, as a peer would send and read them.

use bytes::{Buf, Bytes};
use esker_protocol::fetch::{self, Chunk, Payload};
use esker_protocol::{ProtocolError, Request, Responder, SERVED};
use esker_protocol::{api_versions, decode_response, encode_request};
use kafka_protocol::messages::fetch_response::{FetchableTopicResponse, PartitionData};
use kafka_protocol::messages::{
    ApiKey, ApiVersionsRequest, FetchRequest, FetchResponse, MetadataRequest, TopicName,
};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

fn parse(frame: &'static [u8]) -> Result<Request, ProtocolError> {
    Request::parse(Bytes::from_static(frame))
}

fn unprefixed(mut frame: Bytes) -> Bytes {
    assert_eq!(frame.get_i32() as usize, frame.len());
    frame
}

#[test]
fn api_versions_is_answered_in_every_version() {
    for version in 0..=4 {
        let frame = encode_request(&ApiVersionsRequest::default(), version, 9, "me").unwrap();
        let request = Request::parse(unprefixed(frame)).unwrap();
        assert_eq!(request.client_id.as_deref(), Some("me"));
        let reply = unprefixed(request.responder().encode(&api_versions()).unwrap());
        let (id, response) = decode_response::<ApiVersionsRequest>(reply, version).unwrap();
        assert_eq!((id, response.api_keys), (9, api_versions().api_keys));
        assert_eq!(response.finalized_features.is_empty(), version < 3);
    }
}

#[test]
fn only_an_unknown_api_versions_has_a_reply() {
    let reply = parse(b"\0\x12\0\x63\0\0\0\x09").unwrap_err().reply().unwrap();
    let (id, response) = decode_response::<ApiVersionsRequest>(unprefixed(reply), 0).unwrap();
    assert_eq!((id, response.error_code, response.api_keys.len()), (9, 35, SERVED.len()));
    assert_eq!((response.api_keys[0].api_key, response.api_keys[0].min_version), (0, 0));

    let produce = parse(b"\0\0\0\x02\0\0\0\x09\xff\xff").unwrap_err();
    assert_eq!(produce.to_string(), "version 2 of Produce is not served");
    assert_eq!(produce.reply(), None);
    assert_eq!(parse(b"GET / HTTP/1.1").unwrap_err(), ProtocolError::UnsupportedApi(0x4745));
    assert_eq!(parse(b"\0").unwrap_err(), ProtocolError::Short);
}

#[test]
fn a_false_array_length_is_an_error() {
    let request = parse(b"\0\x03\0\x01\0\0\0\x09\xff\xff\x7f\xff\xff\xff\0").unwrap();
    assert_eq!(request.body::<MetadataRequest>(usize::MAX), Err(ProtocolError::Short));
}

#[test]
fn header_tags_count_as_elements_and_trailing_bytes_do_not_matter() {
    let request = parse(b"\0\x03\0\x09\0\0\0\x09\xff\xff\x02\0\0\x01\x01x\0\0\0\0\0extra").unwrap();
    assert_eq!(request.body::<MetadataRequest>(2).unwrap().topics, None);
    let refusal = ProtocolError::TooManyElements { elements_max: 1 };
    assert_eq!(request.body::<MetadataRequest>(1), Err(refusal));
}

#[test]
fn counting_ends_at_the_limit() {
    // The array is cut short, which a walk to its end would report.
    let request = parse(b"\0\x03\0\x01\0\0\0\x09\xff\xff\0\0\0\x09\0\0").unwrap();
    assert_eq!(request.count_elements(8), Err(ProtocolError::TooManyElements { elements_max: 8 }));
    assert_eq!(request.count_elements(9), Err(ProtocolError::Short));

    let many_header_tags = parse(b"\0\x03\0\x09\0\0\0\x09\xff\xff\xff\x7f");
    assert!(matches!(many_header_tags, Err(ProtocolError::Malformed(_))));
}

#[test]
fn a_string_with_a_varint_length_is_no_longer_than_any_other() {
    for (length, is_valid) in [(32_767, true), (32_768, false)] {
        let name = StrBytes::from_string("x".repeat(length));
        let asked = ApiVersionsRequest::default().with_client_software_name(name);
        let request = Request::parse(unprefixed(encode_request(&asked, 3, 9, "me").unwrap()));
        assert_eq!(request.unwrap().body::<ApiVersionsRequest>(0).is_ok(), is_valid);
    }
}

fn partition<R>(index: i32, records: Vec<R>) -> fetch::Partition<R> {
    fetch::Partition {
        index,
        error_code: 3,
        high_watermark: 40,
        last_stable_offset: 30,
        log_start_offset: 20,
        aborted: (index % 2 == 0).then(|| vec![(8, 9); index as usize]),
        preferred_read_replica: 5,
        records,
    }
}

#[test]
fn fetch_responses_decode_in_every_version() {
    let served = SERVED.iter().find(|served| served.key == ApiKey::Fetch).unwrap();
    let (name, id) = (TopicName("events".into()), Uuid::from_u128(0x0102));
    let (short, long) = (Bytes::from("short"), Bytes::from(vec![7; 20_000]));
    let payloads = [vec![short.clone(), Bytes::new(), long.clone()], vec![], vec![short.clone()]];

    for version in served.min..=served.max {
        let partitions = (0..).zip(payloads.clone()).map(|(n, p)| partition(n, p)).collect();
        let topics = vec![fetch::Topic { name: name.clone(), id, partitions }; 2];
        let responder = Responder { key: ApiKey::Fetch, version, correlation_id: 9 };
        let mut frame = Vec::new();
        for chunk in responder.encode_fetch(fetch::Response {
            throttle_time_ms: 0,
            error_code: 6,
            session_id: 0,
            topics,
        }) {
            if let Chunk::Records(records) = &chunk {
                assert!([short.as_ptr(), long.as_ptr()].contains(&records.as_ptr()));
            }
            let (Chunk::Bytes(bytes) | Chunk::Records(bytes)) = chunk;
            assert!(!bytes.is_empty());
            frame.extend(bytes);
        }

        let partitions = (0..).zip(&payloads).map(|(index, payloads)| {
            PartitionData::default()
                .with_partition_index(index)
                .with_error_code(3)
                .with_high_watermark(40)
                .with_last_stable_offset(30)
                .with_log_start_offset(if version >= 5 { 20 } else { -1 })
                .with_aborted_transactions((index % 2 == 0).then(|| {
                    let aborted =
                        kafka_protocol::messages::fetch_response::AbortedTransaction::default();
                    vec![aborted.with_producer_id(8.into()).with_first_offset(9); index as usize]
                }))
                .with_preferred_read_replica(if version >= 11 { 5 } else { -1 }.into())
                .with_records(Some(payloads.concat().into()))
        });
        let topic = FetchableTopicResponse::default().with_partitions(partitions.collect());
        let topic =
            if version >= 13 { topic.with_topic_id(id) } else { topic.with_topic(name.clone()) };
        let expected = FetchResponse::default()
            .with_error_code(if version >= 7 { 6 } else { 0 })
            .with_responses(vec![topic; 2]);
        assert_eq!(responder.encode(&expected).unwrap(), frame, "version {version}");
        let decoded = decode_response::<FetchRequest>(unprefixed(frame.into()), version);
        assert_eq!(decoded, Ok((9, expected)));
    }
}

#[test]
fn records_that_would_overflow_a_frame_are_left_out_without_a_gap() {
    struct Claimed(usize);
    impl Payload for Claimed {
        fn size_bytes(&self) -> usize {
            self.0
        }
    }
    let partitions = vec![
        partition(0, vec![Claimed(1 << 29), Claimed(usize::MAX), Claimed(1)]),
        partition(1, vec![Claimed(2)]),
    ];
    let topics = vec![fetch::Topic { name: TopicName::default(), id: Uuid::nil(), partitions }];
    let responder = Responder { key: ApiKey::Fetch, version: 18, correlation_id: 9 };
    let chunks = responder.encode_fetch(fetch::Response {
        throttle_time_ms: 0,
        error_code: 0,
        session_id: 0,
        topics,
    });
    let sent = chunks.iter().filter_map(|chunk| match chunk {
        Chunk::Records(records) => Some(records.0),
        Chunk::Bytes(_) => None,
    });
    assert_eq!(sent.collect::<Vec<_>>(), [1 << 29, 2]);
}
