//! Which topics a group reads, so that their offsets neither expire nor can be deleted.

use std::collections::BTreeSet;

use super::group::Group;

pub(super) const CONSUMER_PROTOCOL: &str = "consumer";

/// `None` where the members' metadata cannot be read, so that any topic may be in use.
pub(super) fn topics(group: &Group) -> Option<BTreeSet<&[u8]>> {
    let mut topics = BTreeSet::new();
    for seat in group.roster.seats().values() {
        if group.protocol_type != CONSUMER_PROTOCOL {
            return None;
        }
        for (_, metadata) in &seat.profile.protocols {
            read(metadata, &mut topics)?;
        }
    }
    Some(topics)
}

/// Every version of a subscription starts with its version and its topics. The protocol crate's
/// decoder is not used, because it allocates whatever the count claims.
fn read<'a>(metadata: &'a [u8], topics: &mut BTreeSet<&'a [u8]>) -> Option<()> {
    let (count, mut rest) = metadata.get(2..)?.split_first_chunk()?;
    for _ in 0..u32::from_be_bytes(*count) {
        let (length, tail) = rest.split_first_chunk()?;
        let (topic, tail) = tail.split_at_checked(u16::from_be_bytes(*length).into())?;
        topics.insert(topic);
        rest = tail;
    }
    Some(())
}
