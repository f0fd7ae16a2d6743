//! Work on all cores whose results are needed in order.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Condvar, Mutex, PoisonError};

use crate::error::Result;

/// More threads than this only queue for the disk, and each holds a batch in memory.
const MAX_THREADS: usize = 8;

pub fn threads() -> usize {
    std::thread::available_parallelism().map_or(1, |cores| cores.get().min(MAX_THREADS))
}

struct Turn<C> {
    next: usize,
    consume: C,
    outcome: Result<()>,
    abandoned: bool,
}

/// Wakes the other threads when one panics, so that the panic surfaces instead of a hang.
struct Abandon<'a, C>(&'a Mutex<Turn<C>>, &'a Condvar);

impl<C> Drop for Abandon<'_, C> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.lock().unwrap_or_else(PoisonError::into_inner).abandoned = true;
            self.1.notify_all();
        }
    }
}

/// Calls `produce(0..count)` on all cores and `consume` on each result in order, stopping at the first error.
///
/// A result is consumed by the thread that made it, while it is still in that core's cache, so at most one result
/// per thread is in memory.
pub fn in_order<T>(
    count: usize,
    produce: impl Fn(usize) -> Result<T> + Sync,
    consume: impl FnMut(T) -> Result<()> + Send,
) -> Result<()> {
    let claimed = AtomicUsize::new(0);
    let turn = Mutex::new(Turn { next: 0, consume, outcome: Ok(()), abandoned: false });
    let turned = Condvar::new();
    let work = || {
        let _abandon = Abandon(&turn, &turned);
        loop {
            let mine = claimed.fetch_add(1, Ordering::Relaxed);
            if mine >= count {
                return;
            }
            let produced = produce(mine);
            let Ok(waiting) = turn.lock() else { return };
            let Ok(mut turn) = turned.wait_while(waiting, |t| t.next != mine && t.outcome.is_ok() && !t.abandoned)
            else {
                return;
            };
            if turn.outcome.is_err() || turn.abandoned {
                return;
            }
            turn.outcome = produced.and_then(&mut turn.consume);
            turn.next += 1;
            turned.notify_all();
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..threads().min(count) {
            scope.spawn(work);
        }
        work();
    });
    turn.into_inner().expect("no thread panicked").outcome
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
    #[should_panic]
    fn a_panic_does_not_hang_the_other_threads() {
        let _ = in_order(100, |n| if n == 3 { panic!("planted") } else { Ok(n) }, |_| Ok(()));
    }
}
