//! Threads that spin between the jobs of a step and park between steps.
//!
//! Each thread starts on its own run of a job's tasks, so that it streams through neighbouring
//! memory, and then helps the others. A job never waits for a thread that has not joined it, which
//! keeps a busy or oversubscribed machine from stalling every job.

use std::{
    panic::{self, AssertUnwindSafe},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::*},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use plait_plan::{Error, Result};

/// Longer than the sampling between two decode steps.
const SPIN: Duration = Duration::from_millis(2);
const SPINS_PER_YIELD: u32 = 256;

/// The address of the board that had the latest job. Other pools' workers park at once, so that
/// two models can take turns on the same cores.
static LATEST: AtomicUsize = AtomicUsize::new(0);

struct Job<'a, W> {
    tasks: usize,
    run: &'a (dyn Fn(usize, &mut W) + Sync),
}

#[derive(Default)]
#[repr(align(128))]
struct Padded(AtomicUsize);

#[derive(Default)]
struct Board {
    /// Odd while a job is open.
    epoch: Padded,
    /// Workers that may be looking at the job.
    inside: Padded,
    /// Per thread, the next task of its run.
    cursors: Vec<Padded>,
    job: AtomicPtr<()>,
    closing: AtomicBool,
    panicked: AtomicBool,
}

/// A fixed set of threads, the caller's among them, each with a workspace `W`.
pub struct Pool<W> {
    board: Arc<Board>,
    workers: Vec<JoinHandle<()>>,
    workspace: W,
}

impl<W: Send + 'static> Pool<W> {
    pub fn new(threads: usize, workspace: impl Fn() -> W) -> Result<Self> {
        let cursors = (0..threads.max(1)).map(|_| Padded::default()).collect();
        let board = Arc::new(Board { cursors, ..Board::default() });
        let mut pool = Self { board, workers: Vec::new(), workspace: workspace() };
        for index in 1..threads {
            let (board, workspace) = (pool.board.clone(), workspace());
            let worker = thread::Builder::new().spawn(move || board.serve(index, workspace));
            let failed =
                |cause| Error::Device(format!("could not start {threads} threads: {cause}"));
            pool.workers.push(worker.map_err(failed)?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.board.cursors.len()
    }

    /// Calls `run` once for each task below `tasks`, and returns when all calls have.
    pub fn run(&mut self, tasks: usize, run: &(dyn Fn(usize, &mut W) + Sync)) {
        if tasks <= 1 || self.workers.is_empty() {
            return (0..tasks).for_each(|task| run(task, &mut self.workspace));
        }
        let (board, job) = (&*self.board, Job { tasks, run });
        for (thread, cursor) in board.cursors.iter().enumerate() {
            cursor.0.store(board.first_task(thread, tasks), Relaxed);
        }
        board.job.store((&raw const job).cast_mut().cast(), Relaxed);
        LATEST.store(std::ptr::from_ref(board).addr(), Relaxed);
        board.epoch.0.fetch_add(1, SeqCst);
        self.workers.iter().for_each(|worker| worker.thread().unpark());
        board.work(&job, 0, &mut self.workspace);
        board.epoch.0.fetch_add(1, SeqCst);
        spin_until(|| board.inside.0.load(SeqCst) == 0, || ());
        assert!(!board.panicked.swap(false, Relaxed), "a task panicked");
    }
}

impl<W> Drop for Pool<W> {
    fn drop(&mut self) {
        self.board.closing.store(true, SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // Workers catch the panics of their tasks, so there is nothing to report.
            let _ = worker.join();
        }
    }
}

impl Board {
    fn first_task(&self, thread: usize, tasks: usize) -> usize {
        thread * tasks / self.cursors.len()
    }

    fn work<W>(&self, job: &Job<W>, thread: usize, workspace: &mut W) {
        let threads = self.cursors.len();
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
            for owner in (thread..threads).chain(0..thread) {
                let (cursor, end) = (&self.cursors[owner].0, self.first_task(owner + 1, job.tasks));
                while cursor.load(Relaxed) < end {
                    match cursor.fetch_add(1, Relaxed) {
                        task if task < end => (job.run)(task, workspace),
                        _ => break,
                    }
                }
            }
        }));
        if outcome.is_err() {
            self.panicked.store(true, Relaxed);
        }
    }

    fn serve<W>(&self, thread: usize, mut workspace: W) {
        let mut done = 0;
        loop {
            let (mut epoch, idle_since) = (done, Instant::now());
            let called = || {
                epoch = self.epoch.0.load(SeqCst);
                (epoch != done && epoch % 2 == 1) || self.closing.load(Relaxed)
            };
            spin_until(called, || {
                if idle_since.elapsed() > SPIN
                    || LATEST.load(Relaxed) != std::ptr::from_ref(self).addr()
                {
                    thread::park();
                }
            });
            if self.closing.load(SeqCst) {
                return;
            }
            self.inside.0.fetch_add(1, SeqCst);
            if self.epoch.0.load(SeqCst) == epoch {
                // SAFETY: the job was still open after this thread counted itself inside, so
                // `Pool::run`, which owns it and shares this `W`, waits for the count to fall.
                let job = unsafe { &*self.job.load(Relaxed).cast::<Job<W>>() };
                self.work(job, thread, &mut workspace);
            }
            self.inside.0.fetch_sub(1, SeqCst);
            done = epoch;
        }
    }
}

/// Waits for `ready`, now and then giving way to other threads and calling `rest`.
fn spin_until(mut ready: impl FnMut() -> bool, rest: impl Fn()) {
    let mut spins = 0_u32;
    while !ready() {
        spins = spins.wrapping_add(1);
        if spins.is_multiple_of(SPINS_PER_YIELD) {
            thread::yield_now();
            rest();
        }
        std::hint::spin_loop();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_and_a_panic_reaches_the_caller() {
        let mut pool = Pool::new(5, || ()).unwrap();
        for tasks in (0..300).map(|round| round % 37) {
            let counts: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
            pool.run(tasks, &|task, ()| _ = counts[task].fetch_add(1, Relaxed));
            assert!(counts.iter().all(|count| count.load(Relaxed) == 1));
        }
        let failing = AssertUnwindSafe(|| pool.run(9, &|task, ()| assert_ne!(task, 7)));
        assert!(panic::catch_unwind(failing).is_err());
        pool.run(9, &|task, ()| assert!(task < 9));
    }
}
