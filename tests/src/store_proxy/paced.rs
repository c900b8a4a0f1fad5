//! A body that flows no faster than a given rate. HTTP/1.1 moves one body at a time, so this also
//! limits its connection.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use hyper::body::{Body, Bytes, Frame, Incoming};
use tokio::time::{Instant, Sleep, sleep_until};

/// Small enough for a smooth flow, and large enough that timers cost little.
const SLICES_PER_SECOND: u64 = 200;
/// Deadlines add up, so that late timers do not lower the rate. A longer stall is not made up for.
const CATCH_UP_MAX: Duration = Duration::from_millis(20);

pub struct Paced {
    body: Incoming,
    bytes_per_second: Option<u64>,
    /// Bytes that were received, and have no deadline yet.
    waiting: Bytes,
    /// The bytes to send when `due` has passed.
    slice: Bytes,
    due: Pin<Box<Sleep>>,
}

impl Paced {
    pub fn new(body: Incoming, bytes_per_second: Option<u64>) -> Paced {
        let due = Box::pin(sleep_until(Instant::now()));
        Paced { body, bytes_per_second, waiting: Bytes::new(), slice: Bytes::new(), due }
    }
}

impl Body for Paced {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Paced { body, bytes_per_second, waiting, slice, due } = self.get_mut();
        let Some(rate) = *bytes_per_second else { return Pin::new(body).poll_frame(context) };
        if slice.is_empty() {
            if waiting.is_empty() {
                match ready!(Pin::new(body).poll_frame(context)) {
                    Some(Ok(frame)) if frame.is_data() => *waiting = frame.into_data().unwrap(),
                    other => return Poll::Ready(other),
                }
            }
            *slice = waiting.split_to(waiting.len().min(rate.div_ceil(SLICES_PER_SECOND) as usize));
            let start = due.deadline().max(Instant::now() - CATCH_UP_MAX);
            due.as_mut().reset(start + Duration::from_secs_f64(slice.len() as f64 / rate as f64));
        }
        ready!(due.as_mut().poll(context));
        Poll::Ready(Some(Ok(Frame::data(std::mem::take(slice)))))
    }

    fn is_end_stream(&self) -> bool {
        self.slice.is_empty() && self.waiting.is_empty() && self.body.is_end_stream()
    }
}
