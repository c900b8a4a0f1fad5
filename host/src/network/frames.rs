//! Reads frames, each a big-endian 32-bit length and a body, within a memory budget.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Once, Weak};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use memmap2::MmapMut;
use parking_lot::Mutex;
use tokio::io::AsyncReadExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout, timeout_at};

use super::Reader;

/// Frames up to this size are cut from a connection's own buffer, many to a read. Larger ones are
/// read straight into a buffer from the pool.
const SMALL_FRAME_BYTES_MAX: usize = 16 << 10;
/// The limits of a connection's own buffer, unless a frame needs more.
const ROOM_BYTES_MIN: usize = 1 << 10;
const ROOM_BYTES_MAX: usize = 8 << 10;
/// The largest pooled buffer: room for the largest request of a client with default settings.
const POOLED_BYTES_MAX: usize = 2 << 20;
/// How many bytes of unused buffers the pool keeps, and for how long.
const IDLE_BYTES_MAX: usize = 32 << 20;
const IDLE_TIME: Duration = Duration::from_millis(500);
/// A frame holds its share of the budget while it arrives, so it can't take for ever.
const ARRIVAL_TIME_MAX: Duration = Duration::from_secs(30);
/// While other frames wait for the budget, a frame loses its share if `STRIDE_BYTES` of it take
/// longer than this to arrive.
const STRIDE_TIME_MAX: Duration = Duration::from_secs(2);
const STRIDE_BYTES: usize = 16 << 10;
/// A frame takes its share only once this much has come, so a false length alone costs nothing.
const PREFIX_BYTES: usize = 256;

/// The memory that the frames of many connections share. A frame's share returns when the last
/// slice of it is dropped.
pub struct Buffers {
    frame_bytes_max: usize,
    ordinary: Arc<Semaphore>,
    /// Frames above [`POOLED_BYTES_MAX`] have their own budget, so that a frame with a false length
    /// can delay only other oversize frames.
    oversize: Arc<Semaphore>,
    idle: Mutex<IdleBuffers>,
    trimming: Once,
}

/// The pool of unused buffers. Fresh memory costs a page fault for every 4 KiB, which is slower
/// than the copy into it. The buffers are mappings, because the allocator would not return the
/// memory of a burst to the system.
#[derive(Default)]
struct IdleBuffers {
    oldest_first: VecDeque<(Instant, MmapMut)>,
    size_bytes: usize,
}

impl IdleBuffers {
    fn take(&mut self, capacity: usize) -> Option<MmapMut> {
        let found = self.oldest_first.iter().rposition(|(_, it)| it.len() == capacity)?;
        self.size_bytes -= capacity;
        self.oldest_first.remove(found).map(|(_, buffer)| buffer)
    }

    fn put(&mut self, buffer: MmapMut) {
        self.size_bytes += buffer.len();
        self.oldest_first.push_back((Instant::now(), buffer));
        self.trim();
    }

    fn trim(&mut self) {
        while let Some((_, buffer)) = self.oldest_first.pop_front_if(|(since, _)| {
            self.size_bytes > IDLE_BYTES_MAX || since.elapsed() >= IDLE_TIME
        }) {
            self.size_bytes -= buffer.len();
        }
    }
}

impl Buffers {
    /// At most `budget_bytes` in ordinary frames, and `frame_bytes_max` more in oversize ones.
    pub fn new(frame_bytes_max: usize, budget_bytes: usize) -> Arc<Buffers> {
        Arc::new(Buffers {
            frame_bytes_max,
            ordinary: Arc::new(Semaphore::new(budget_bytes.max(POOLED_BYTES_MAX))),
            oversize: Arc::new(Semaphore::new(frame_bytes_max)),
            idle: Mutex::default(),
            trimming: Once::new(),
        })
    }

    fn budget(&self, is_oversize: bool) -> &Arc<Semaphore> {
        if is_oversize { &self.oversize } else { &self.ordinary }
    }
}

/// One connection's use of the shared [`Buffers`].
pub struct BufferUsage {
    buffers: Arc<Buffers>,
    /// How many ordinary frames, and how many oversize frames, the connection holds.
    counts: [AtomicUsize; 2],
}

impl BufferUsage {
    /// Whether the connection holds part of a budget that is exhausted, and so may be blocking
    /// others.
    pub fn holds_exhausted_budget(&self) -> bool {
        [false, true].into_iter().any(|is_oversize| {
            self.counts[usize::from(is_oversize)].load(Relaxed) > 0
                && self.buffers.budget(is_oversize).available_permits() == 0
        })
    }

    fn count(&self, size_bytes: usize) -> &AtomicUsize {
        &self.counts[usize::from(size_bytes > POOLED_BYTES_MAX)]
    }

    async fn lease(self: &Arc<Self>, size_bytes: usize) -> io::Result<Lease> {
        let (buffers, is_oversize) = (&self.buffers, size_bytes > POOLED_BYTES_MAX);
        buffers.trimming.call_once(|| _ = tokio::spawn(trim(Arc::downgrade(buffers))));
        let capacity = if is_oversize { size_bytes } else { size_bytes.next_power_of_two() };
        let share = buffers.budget(is_oversize).clone().acquire_many_owned(capacity as u32).await;
        let _share = share.expect("budgets are never closed");
        let pooled = buffers.idle.lock().take(capacity);
        let buffer = pooled.map_or_else(|| MmapMut::map_anon(capacity), Ok)?;
        self.count(size_bytes).fetch_add(1, Relaxed);
        Ok(Lease { buffer: Some(buffer), size_bytes, holder: self.clone(), _share })
    }
}

async fn trim(pool: Weak<Buffers>) {
    while let Some(buffers) = pool.upgrade() {
        buffers.idle.lock().trim();
        drop(buffers);
        tokio::time::sleep(IDLE_TIME / 2).await;
    }
}

struct Lease {
    /// It is there until the lease is dropped.
    buffer: Option<MmapMut>,
    size_bytes: usize,
    holder: Arc<BufferUsage>,
    _share: OwnedSemaphorePermit,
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
        self.holder.count(self.size_bytes).fetch_sub(1, Relaxed);
        if let Some(buffer) = self.buffer.take_if(|buffer| buffer.len() <= POOLED_BYTES_MAX) {
            self.holder.buffers.idle.lock().put(buffer);
        }
    }
}

/// The frames that arrive on one connection.
pub struct Frames {
    reader: Reader,
    unread: BytesMut,
    /// The room that `unread` is given next. It doubles each time, so a quiet connection has little.
    room_bytes: usize,
    usage: Arc<BufferUsage>,
}

impl Frames {
    pub fn new(reader: Reader, buffers: Arc<Buffers>) -> Frames {
        let usage = Arc::new(BufferUsage { buffers, counts: Default::default() });
        Frames { reader, unread: BytesMut::new(), room_bytes: ROOM_BYTES_MIN, usage }
    }

    pub fn usage(&self) -> Arc<BufferUsage> {
        self.usage.clone()
    }

    /// Whatever has come beyond the last frame is lost.
    pub fn into_reader(self) -> Reader {
        self.reader
    }

    /// The next frame's body. A closed connection is `UnexpectedEof`. If this is cancelled, the
    /// connection is of no further use.
    pub async fn next(&mut self) -> io::Result<Bytes> {
        self.next_up_to(self.usage.buffers.frame_bytes_max).await
    }

    /// For a connection that is not trusted yet. Accepts only a frame that is small enough to need
    /// none of the shared budget.
    pub async fn next_small(&mut self) -> io::Result<Bytes> {
        self.next_up_to(SMALL_FRAME_BYTES_MAX).await
    }

    async fn next_up_to(&mut self, limit: usize) -> io::Result<Bytes> {
        self.fill(4).await?;
        let size_bytes = self.unread.get_u32() as usize;
        if size_bytes > limit {
            let message = format!("a frame of {size_bytes} bytes is past the limit of {limit}");
            return Err(io::Error::new(io::ErrorKind::InvalidData, message));
        }
        if size_bytes <= SMALL_FRAME_BYTES_MAX {
            self.fill(size_bytes).await?;
            return Ok(self.unread.split_to(size_bytes).freeze());
        }
        self.fill(PREFIX_BYTES).await?;
        // The deadline for the first stride starts before the wait for a buffer, because a
        // well-behaved sender has sent those bytes by the time the buffer is granted.
        let mut due = Instant::now() + STRIDE_TIME_MAX;
        let mut lease = self.usage.lease(size_bytes).await?;
        let mut filled = self.unread.len().min(size_bytes);
        self.unread.copy_to_slice(&mut lease.as_mut()[..filled]);
        let arrival = async {
            let mut goal = filled + STRIDE_BYTES;
            while filled < size_bytes {
                match timeout_at(due, self.reader.read(&mut lease.as_mut()[filled..])).await {
                    Ok(Ok(0)) => return Err(io::Error::from(io::ErrorKind::UnexpectedEof)),
                    Ok(read) => filled += read?,
                    Err(late) if self.usage.holds_exhausted_budget() => return Err(late.into()),
                    Err(_) => due = Instant::now() + STRIDE_TIME_MAX / 4,
                }
                if filled >= goal {
                    goal = filled + STRIDE_BYTES;
                    due = Instant::now() + STRIDE_TIME_MAX;
                }
            }
            Ok(())
        };
        timeout(ARRIVAL_TIME_MAX, arrival).await??;
        Ok(Bytes::from_owner(lease))
    }

    async fn fill(&mut self, size_bytes: usize) -> io::Result<()> {
        while self.unread.len() < size_bytes {
            if self.unread.capacity() < size_bytes.max(ROOM_BYTES_MIN / 2) {
                self.unread.reserve(size_bytes.max(self.room_bytes));
                self.room_bytes = ROOM_BYTES_MAX.min(2 * self.room_bytes);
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
    use tokio::io::AsyncWriteExt;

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
        assert_eq!(buffers.idle.lock().size_bytes, 1 << 20);
        tokio::time::sleep(2 * IDLE_TIME).await;
        assert_eq!(buffers.idle.lock().size_bytes, 0);
    }

    #[tokio::test(start_paused = true)]
    async fn any_number_of_slow_senders_delay_a_frame_by_only_one_stride() {
        let buffers = Buffers::new(4 << 20, 2 << 20);
        for _ in 0..50 {
            let (mut sender, reader) = tokio::io::duplex(64 << 10);
            let mut frames = Frames::new(Box::new(reader), buffers.clone());
            tokio::spawn(async move { frames.next().await.unwrap_err() });
            tokio::spawn(async move {
                sender.write_u32(2 << 20).await.unwrap();
                sender.write_all(&[0; PREFIX_BYTES]).await.unwrap();
                while sender.write_u8(0).await.is_ok() {
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            });
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
        let mut prompt = frames(&[1 << 20], buffers);
        let frame = timeout(2 * STRIDE_TIME_MAX, prompt.next()).await;
        assert_eq!(frame.unwrap().unwrap().len(), 1 << 20);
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
