//! Walks a request's body without allocating, to prove that its lengths are true.
//!
//! `kafka-protocol` reserves room for whatever an array's length claims, so five bytes can abort
//! the process. This module can go once that crate bounds its own decoding.

mod grammar;
mod requests;
#[cfg(test)]
mod tests;

use bytes::Buf;
use kafka_protocol::messages::ApiKey;

use crate::{ProtocolError, wire};
use grammar::Shape;

/// As in Kafka, for the varint lengths of flexible versions too. A topic's name is compared and
/// hashed for each of its partitions, so its length multiplies the work.
const TEXT_BYTES_MAX: usize = i16::MAX as usize;

/// The number of array elements and tagged fields in a request, all of which are really there. The
/// walk ends as soon as there are more than `elements_max`.
pub fn count(
    key: ApiKey,
    version: i16,
    header_tags: usize,
    mut body: &[u8],
    elements_max: usize,
) -> Result<usize, ProtocolError> {
    let flexible = wire::is_flexible(key, version);
    let mut walk = Walk { version, flexible, elements: 0, elements_max };
    let fields = requests::fields(key).ok_or(ProtocolError::UnsupportedApi(key as i16))?;
    walk.add_elements(header_tags)?;
    walk.fields(fields, &mut body)?;
    Ok(walk.elements)
}

/// Every element takes at least a byte, so a walk costs no more than the body's size.
struct Walk {
    version: i16,
    flexible: bool,
    elements: usize,
    elements_max: usize,
}

impl Walk {
    fn add_elements(&mut self, count: usize) -> Result<(), ProtocolError> {
        self.elements = self.elements.saturating_add(count);
        if self.elements > self.elements_max {
            return Err(ProtocolError::TooManyElements { elements_max: self.elements_max });
        }
        Ok(())
    }

    fn value(&mut self, shape: Shape, bytes: &mut &[u8]) -> Result<(), ProtocolError> {
        match shape {
            Shape::Fixed(size_bytes) => wire::take(bytes, size_bytes).map(drop),
            Shape::Prefixed(width_bytes) => {
                let length = self.length(width_bytes, bytes)?;
                if width_bytes == size_of::<i16>() && length > TEXT_BYTES_MAX {
                    return Err(ProtocolError::malformed("a string has more than 32,767 bytes"));
                }
                wire::take(bytes, length).map(drop)
            }
            Shape::Array(element) => self.array(*element, bytes),
            Shape::Rows(fields) => self.array(Shape::Struct(fields), bytes),
            Shape::Struct(fields) => self.fields(fields, bytes),
            Shape::Optional(inner) if bytes.try_get_i8()? == 1 => self.value(*inner, bytes),
            Shape::Since(first, inner) if self.version >= first => self.value(*inner, bytes),
            Shape::Until(last, inner) if self.version <= last => self.value(*inner, bytes),
            Shape::Optional(_) | Shape::Since(..) | Shape::Until(..) | Shape::Tagged(..) => Ok(()),
        }
    }

    /// Null counts as empty: the decoder knows where it is allowed.
    fn length(&self, width_bytes: usize, bytes: &mut &[u8]) -> Result<usize, ProtocolError> {
        if self.flexible {
            return Ok(wire::take_varint(bytes)?.saturating_sub(1));
        }
        Ok(usize::try_from(bytes.try_get_int(width_bytes)?).unwrap_or(0))
    }

    fn array(&mut self, element: Shape, bytes: &mut &[u8]) -> Result<(), ProtocolError> {
        let length = self.length(4, bytes)?;
        self.add_elements(length)?;
        (0..length).try_for_each(|_| self.value(element, bytes))
    }

    fn fields(&mut self, fields: &[Shape], bytes: &mut &[u8]) -> Result<(), ProtocolError> {
        fields.iter().try_for_each(|&field| self.value(field, bytes))?;
        let tags = if self.flexible { wire::take_varint(bytes)? } else { 0 };
        self.add_elements(tags)?;
        for _ in 0..tags {
            let (tag, mut content) = wire::take_tagged(bytes)?;
            // The decoder reads a tag that it knows without regard to its stated size. Unless the
            // two agree, it would carry on from a different place than this walk does.
            if let Some(shape) = known_tag(fields, tag) {
                self.value(shape, &mut content)?;
                if !content.is_empty() {
                    return Err(ProtocolError::malformed("a tagged field has the wrong size"));
                }
            }
        }
        Ok(())
    }
}

fn known_tag(fields: &[Shape], tag: usize) -> Option<Shape> {
    fields.iter().find_map(|field| match *field {
        Shape::Tagged(known, shape) if known == tag => Some(*shape),
        _ => None,
    })
}
