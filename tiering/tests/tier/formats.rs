//! Golden bytes, spelled out from `docs/bucket.md` without the codecs' help.

use crate::fixture::{CLUSTER, Fixture, ID, folder, key};

fn envelope(magic: &[u8], body: &[&[u8]]) -> Vec<u8> {
    let body = body.concat();
    let summed = [magic, &[0, 1], &(body.len() as u32).to_be_bytes(), &body].concat();
    [&summed[..], &crc32fast::hash(&summed).to_be_bytes()].concat()
}

#[tokio::test(start_paused = true)]
async fn golden_bytes() {
    let fixture = Fixture::new(1);
    fixture.append(&[42], 3);
    fixture.flush().await;
    fixture.bucket.store.claim(fixture.bucket.owner).await.unwrap();
    fixture.bucket.publish_state("catalog", 3, b"topics").await.unwrap();
    let (objects, entry) = (fixture.objects(), fixture.root().entries()[0]);
    let batch = fixture.log.lock().batches[0].1.clone();
    let (cluster, topic) = (CLUSTER.0.as_bytes(), ID.topic.0.as_bytes());

    let identity = [&cluster[..], topic, &[0, 0, 0, 7], &[0; 8]].concat();
    let footer = envelope(
        b"ESKI",
        &[
            b"\x83\xacidentity_crc\xce",
            &crc32fast::hash(&identity).to_be_bytes(),
            b"\xa6blocks\x91\x85\xa8position\x3a\xaasize_bytes\x47\xabnext_offset\x01",
            b"\xb4largest_timestamp_ms\x2a\xa3crc\xce",
            &crc32fast::hash(&batch).to_be_bytes(),
            b"\xa7aborted\x90",
        ],
    );
    let trailer = (footer.len() as u32 + 4).to_be_bytes();
    let fragment = [&envelope(b"ESKF", &[&identity])[..], &batch, &footer, &trailer].concat();
    assert_eq!(objects.get(&key(&entry)), fragment);

    let root = envelope(
        b"ESKR",
        &[
            b"\x83\xa4root\x84\xa7version\x01\xacstart_offset\0\xaaend_offset\x01",
            b"\xa7entries\x91\xc4\x49",
            &bytes::Bytes::from(entry),
            b"\xb2last_stable_offset\x01\xa5state\xc4\x0astate at 1",
        ],
    );
    assert_eq!(objects.get(&format!("{}/roots/0000000001-00000000000000000001", folder())), root);

    let owner = [b"\x83\xa7cluster\xc4\x10", &cluster[..], b"\xaageneration\x01\xa8claim_id\0"];
    assert_eq!(objects.get("owners/0000000001"), envelope(b"ESKO", &owner));
    let state = objects.get(&format!("{CLUSTER}/state/catalog/0000000001-00000000000000000003"));
    assert_eq!(state, envelope(b"ESKD", &[b"topics"]));
}
