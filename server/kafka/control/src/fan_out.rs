//! Serves the partitions of a request concurrently, but only so many at once.

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};

/// A future takes kilobytes, where the entry that asks for it takes a few bytes of a request.
const RUNNING_MAX: usize = 128;

/// Runs `start` for each number below `count`, and returns the results in that order.
pub async fn fan_out<T, F: Future<Output = T>>(count: usize, start: impl Fn(usize) -> F) -> Vec<T> {
    let mut results = Vec::<Option<T>>::with_capacity(count);
    let mut running = FuturesUnordered::new();
    loop {
        while results.len() < count && running.len() < RUNNING_MAX {
            let place = results.len();
            running.push(start(place).map(move |result| (place, result)));
            results.push(None);
        }
        match running.next().await {
            Some((place, result)) => results[place] = Some(result),
            None => return results.into_iter().flatten().collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[tokio::test]
    async fn results_keep_their_order_and_only_so_many_futures_exist() {
        let (existing, most) = (&Cell::new(0_usize), &Cell::new(0_usize));
        let start = |place: usize| {
            existing.set(existing.get() + 1);
            most.set(most.get().max(existing.get()));
            async move {
                for _ in 0..place % 3 {
                    tokio::task::yield_now().await;
                }
                existing.set(existing.get() - 1);
                place
            }
        };
        assert_eq!(fan_out(1000, start).await, Vec::from_iter(0..1000_usize));
        assert_eq!(most.get(), RUNNING_MAX);
    }
}
