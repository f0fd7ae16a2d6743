//! Work on all cores whose results are needed in order.

use std::collections::BTreeMap;
use std::mem::DropGuard;
use std::sync::{Condvar, Mutex, PoisonError};

use crate::error::Result;

/// More threads than this only queue for the disk, and each holds batches in memory.
const MAX_THREADS: usize = 8;

pub fn threads() -> usize {
    std::thread::available_parallelism().map_or(1, |cores| cores.get().min(MAX_THREADS))
}

/// For each thread, how many results may be made and not yet consumed. With one, each would wait for the slowest.
const AHEAD: usize = 3;

struct Queue<T, C> {
    claimed: usize,
    consumed: usize,
    ready: BTreeMap<usize, Result<T>>,
    /// `None` while a thread is using it.
    consume: Option<C>,
    outcome: Result<()>,
    stopped: bool,
}

/// Calls `produce(0..count)` on all cores and `consume` on each result in order, stopping at the first error.
///
/// A result whose turn has come is consumed by the thread that made it, while it is still in that core's cache.
pub fn in_order<T: Send>(
    count: usize,
    produce: impl Fn(usize) -> Result<T> + Sync,
    consume: impl FnMut(T) -> Result<()> + Send,
) -> Result<()> {
    let (threads, ready, consume) = (threads().min(count), BTreeMap::new(), Some(consume));
    let shared = Mutex::new(Queue { claimed: 0, consumed: 0, ready, consume, outcome: Ok(()), stopped: false });
    let advanced = Condvar::new();
    let lock = || shared.lock().expect("nothing panics under the lock");
    let claim = || {
        let is_full =
            |queue: &mut Queue<_, _>| !queue.stopped && queue.claimed - queue.consumed >= AHEAD * threads.max(1);
        let mut queue = advanced.wait_while(lock(), is_full).expect("nothing panics under the lock");
        (!queue.stopped && queue.claimed < count).then(|| {
            queue.claimed += 1;
            queue.claimed - 1
        })
    };
    let work = || {
        // Wakes the other threads when this one panics, so that the panic surfaces instead of a hang.
        let _abandon = DropGuard::new((), |()| {
            if std::thread::panicking() {
                shared.lock().unwrap_or_else(PoisonError::into_inner).stopped = true;
                advanced.notify_all();
            }
        });
        while let Some(mine) = claim() {
            let produced = produce(mine);
            let mut queue = lock();
            queue.ready.insert(mine, produced);
            let Some(mut consume) = queue.consume.take() else { continue };
            while let next = queue.consumed
                && !queue.stopped
                && let Some(produced) = queue.ready.remove(&next)
            {
                drop(queue);
                let outcome = produced.and_then(&mut consume);
                queue = lock();
                queue.consumed += 1;
                queue.stopped |= outcome.is_err();
                queue.outcome = outcome;
                advanced.notify_all();
            }
            queue.consume = Some(consume);
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..threads {
            scope.spawn(work);
        }
        work();
    });
    shared.into_inner().expect("no thread panicked").outcome
}

pub fn for_each<T: Sync>(items: &[T], visit: impl Fn(&T) + Sync) {
    let visit = |n: usize| {
        visit(&items[n]);
        Ok(())
    };
    in_order(items.len(), visit, Ok).expect("nothing fails");
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Error;

    #[test]
    fn results_arrive_in_order_up_to_the_first_error() {
        let mut seen = Vec::new();
        let produce = |n| if n < 700 { Ok(n) } else { Err(Error::failed(n)) };
        let outcome = in_order(1000, produce, |n| {
            seen.push(n);
            Ok(())
        });
        assert_eq!(outcome.unwrap_err().message, "700");
        assert_eq!(seen, (0..700).collect::<Vec<_>>());
    }

    #[test]
    fn a_slow_consumer_holds_the_producers_back() {
        use std::sync::atomic::{AtomicUsize, Ordering};
        let produced = AtomicUsize::new(0);
        let produce = |n| Ok((n, produced.fetch_add(1, Ordering::SeqCst)));
        let consume = |(n, _)| {
            std::thread::sleep(std::time::Duration::from_millis(1));
            assert!(produced.load(Ordering::SeqCst) <= n + AHEAD * threads());
            Ok(())
        };
        in_order(100, produce, consume).unwrap();
        assert_eq!(produced.into_inner(), 100);
    }

    #[test]
    #[should_panic]
    fn a_panic_does_not_hang_the_other_threads() {
        let _ = in_order(100, |n| if n == 3 { panic!("planted") } else { Ok(n) }, |_| Ok(()));
    }
}
