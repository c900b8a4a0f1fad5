//! Reads frames, each a big-endian 32-bit length and a body, within a memory budget.

use std::io;
use std::sync::{Arc, Once, Weak};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use memmap2::MmapMut;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

/// Frames up to this size are cut from a connection's own buffer, many to a read. Larger ones are
/// read straight into a buffer from the pool.
const SMALL_FRAME_BYTES_MAX: usize = 16 << 10;
/// The largest pooled buffer: room for the largest request of a client with default settings.
const POOLED_BYTES_MAX: usize = 2 << 20;
/// What the pool keeps of buffers that nobody uses, and for how long.
const IDLE_BYTES_MAX: usize = 32 << 20;
const IDLE_TIME: Duration = Duration::from_millis(500);
/// A frame holds its share of the budget while it arrives, so it can't take for ever.
const ARRIVAL_TIME_MAX: Duration = Duration::from_secs(30);
/// While other frames wait for the budget, one that makes no progress for this long loses its share.
const STALL_MAX: Duration = Duration::from_secs(2);
/// A frame takes its share only once this much has come, so a false length alone costs nothing.
const EARNEST_BYTES: usize = 256;

/// The memory that the frames of many connections share. A frame's share returns when the last
/// slice of it is dropped.
pub struct Buffers {
    frame_bytes_max: usize,
    ordinary: Arc<Semaphore>,
    /// Frames above [`POOLED_BYTES_MAX`] wait apart, so that a false length holds up only its kind.
    outsize: Arc<Semaphore>,
    /// Fresh memory costs a page fault for every 4 KiB, which is more than the copy into it.
    /// These are mappings, since the allocator would keep what a burst has taken. Oldest first.
    idle: Mutex<Vec<(Instant, MmapMut)>>,
    trimming: Once,
}

impl Buffers {
    /// At most `budget_bytes` in ordinary frames, and `frame_bytes_max` more in outsize ones.
    pub fn new(frame_bytes_max: usize, budget_bytes: usize) -> Arc<Buffers> {
        Arc::new(Buffers {
            frame_bytes_max,
            ordinary: Arc::new(Semaphore::new(budget_bytes.max(POOLED_BYTES_MAX))),
            outsize: Arc::new(Semaphore::new(frame_bytes_max)),
            idle: Mutex::default(),
            trimming: Once::new(),
        })
    }

    async fn lease(self: &Arc<Self>, size_bytes: usize) -> io::Result<Lease> {
        self.trimming.call_once(|| _ = tokio::spawn(trim(Arc::downgrade(self))));
        let (budget, capacity) = match size_bytes {
            ..=POOLED_BYTES_MAX => (&self.ordinary, size_bytes.next_power_of_two()),
            _ => (&self.outsize, size_bytes),
        };
        let share = budget.clone().acquire_many_owned(capacity as u32).await;
        let share = share.expect("budgets are never closed");
        let mut idle = self.idle.lock();
        let buffer = match idle.iter().rposition(|(_, buffer)| buffer.len() == capacity) {
            Some(found) => idle.remove(found).1,
            None => MmapMut::map_anon(capacity)?,
        };
        Ok(Lease { buffer: Some(buffer), size_bytes, pool: self.clone(), share })
    }
}

async fn trim(pool: Weak<Buffers>) {
    while let Some(buffers) = pool.upgrade() {
        buffers.idle.lock().retain(|(since, _)| since.elapsed() < IDLE_TIME);
        drop(buffers);
        tokio::time::sleep(IDLE_TIME / 2).await;
    }
}

struct Lease {
    /// It is there until the lease is dropped.
    buffer: Option<MmapMut>,
    size_bytes: usize,
    pool: Arc<Buffers>,
    share: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Lease {
    fn as_ref(&self) -> &[u8] {
        self.buffer.as_ref().map_or(&[], |buffer| &buffer[..self.size_bytes])
    }
}

impl AsMut<[u8]> for Lease {
    fn as_mut(&mut self) -> &mut [u8] {
        self.buffer.as_mut().map_or(&mut [], |buffer| &mut buffer[..self.size_bytes])
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut idle = self.pool.idle.lock();
        let kept = self.buffer.take_if(|buffer| buffer.len() <= POOLED_BYTES_MAX);
        idle.extend(kept.map(|buffer| (Instant::now(), buffer)));
        while idle.iter().map(|(_, buffer)| buffer.len()).sum::<usize>() > IDLE_BYTES_MAX {
            idle.remove(0);
        }
    }
}

/// The frames that arrive on one connection.
pub struct Frames {
    reader: Box<dyn AsyncRead + Send + Unpin>,
    unread: BytesMut,
    buffers: Arc<Buffers>,
}

impl Frames {
    pub fn new(reader: Box<dyn AsyncRead + Send + Unpin>, buffers: Arc<Buffers>) -> Frames {
        Frames { reader, unread: BytesMut::new(), buffers }
    }

    /// The next frame's body. A closed connection is `UnexpectedEof`. If this is cancelled, the
    /// connection is of no further use.
    pub async fn next(&mut self) -> io::Result<Bytes> {
        self.fill(4).await?;
        let size_bytes = self.unread.get_u32() as usize;
        let limit = self.buffers.frame_bytes_max;
        if size_bytes > limit {
            let message = format!("a frame of {size_bytes} bytes is past the limit of {limit}");
            return Err(io::Error::new(io::ErrorKind::InvalidData, message));
        }
        if size_bytes <= SMALL_FRAME_BYTES_MAX {
            self.fill(size_bytes).await?;
            return Ok(self.unread.split_to(size_bytes).freeze());
        }
        self.fill(EARNEST_BYTES).await?;
        let mut lease = self.buffers.lease(size_bytes).await?;
        let mut filled = self.unread.len().min(size_bytes);
        self.unread.copy_to_slice(&mut lease.as_mut()[..filled]);
        let arrival = async {
            while filled < size_bytes {
                let rest = &mut lease.as_mut()[filled..];
                match tokio::time::timeout(STALL_MAX, self.reader.read(rest)).await {
                    Ok(Ok(0)) => return Err(io::Error::from(io::ErrorKind::UnexpectedEof)),
                    Ok(read) => filled += read?,
                    Err(stalled) if lease.share.semaphore().available_permits() == 0 => {
                        return Err(stalled.into());
                    }
                    Err(_) => {}
                }
            }
            Ok(())
        };
        tokio::time::timeout(ARRIVAL_TIME_MAX, arrival).await??;
        Ok(Bytes::from_owner(lease))
    }

    async fn fill(&mut self, size_bytes: usize) -> io::Result<()> {
        while self.unread.len() < size_bytes {
            if self.unread.capacity() < size_bytes.max(512) {
                self.unread.reserve(size_bytes.max(SMALL_FRAME_BYTES_MAX / 2));
            }
            if self.reader.read_buf(&mut self.unread).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use bytes::BufMut;

    use super::*;

    fn frames(sizes: &[usize], buffers: Arc<Buffers>) -> Frames {
        let mut wire = Vec::new();
        for (number, &size) in sizes.iter().enumerate() {
            wire.put_u32(size as u32);
            wire.put_bytes(number as u8, size);
        }
        Frames::new(Box::new(io::Cursor::new(wire)), buffers)
    }

    #[tokio::test]
    async fn frames_of_every_class_arrive_whole() {
        let sizes = [0, 1, 16 << 10, (16 << 10) + 1, 7, 3 << 20, 100_000, 100_001, 9];
        let mut frames = frames(&sizes, Buffers::new(4 << 20, 0));
        for (number, size) in sizes.into_iter().enumerate() {
            assert_eq!(frames.next().await.unwrap(), vec![number as u8; size]);
        }
        assert_eq!(frames.next().await.unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    }

    #[tokio::test(start_paused = true)]
    async fn the_pool_gives_back_what_a_burst_took() {
        let buffers = Buffers::new(4 << 20, 0);
        frames(&[1 << 20], buffers.clone()).next().await.unwrap();
        assert_eq!(buffers.idle.lock().len(), 1);
        tokio::time::sleep(2 * IDLE_TIME).await;
        assert_eq!(buffers.idle.lock().len(), 0);
    }

    #[tokio::test]
    async fn a_frame_past_the_limit_is_refused() {
        let error = frames(&[101], Buffers::new(100, 0)).next().await.unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::InvalidData);
    }

    #[tokio::test(start_paused = true)]
    async fn a_frame_waits_until_an_earlier_one_frees_the_budget() {
        let buffers = Buffers::new(4 << 20, 2 << 20);
        let held = frames(&[2 << 20], buffers.clone()).next().await.unwrap();
        let mut second = frames(&[1 << 20], buffers);
        let mut next = std::pin::pin!(second.next());
        assert!(tokio::time::timeout(Duration::from_secs(5), &mut next).await.is_err());
        drop(held);
        assert_eq!(next.await.unwrap().len(), 1 << 20);
    }
}
