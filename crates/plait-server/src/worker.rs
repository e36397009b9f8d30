//! The engine's thread.

use std::sync::mpsc::{self, Receiver, Sender};

use plait_engine::Engine;

use crate::{
    metrics::Metric,
    problem::{Problem, Result},
    server::Shared,
    task::Task,
};

/// A task, or `None` to stop.
type Order = Option<Box<Task>>;

/// How other threads reach the engine's.
pub struct Worker(Sender<Order>);

impl Worker {
    /// The second value is for [`work`].
    pub fn new() -> (Self, Receiver<Order>) {
        let (sender, orders) = mpsc::channel();
        (Self(sender), orders)
    }

    pub fn submit(&self, task: Task) -> Result<()> {
        self.0.send(Some(Box::new(task))).map_err(|_| Problem::Stopping)
    }

    /// Fails the unfinished tasks, saves the cache and ends the thread.
    pub fn stop(&self) {
        let _ = self.0.send(None);
    }
}

/// Steps the engine while there is work, and sleeps while there is none, until it is stopped.
pub fn work(mut engine: Engine, orders: Receiver<Order>, shared: &Shared) {
    let mut tasks: Vec<Task> = Vec::new();
    let (mut is_busy, mut is_stopping) = (false, false);
    while !is_stopping {
        let first = if is_busy { None } else { orders.recv().ok() };
        for order in first.into_iter().chain(orders.try_iter()) {
            is_stopping |= order.is_none();
            tasks.extend(order.map(|mut task| {
                task.submit(&mut engine);
                *task
            }));
        }
        if is_stopping {
            tasks.iter_mut().for_each(|task| task.fail(Problem::Stopping));
        } else {
            is_busy = engine.step(|id, event| {
                let found = tasks.iter_mut().find_map(|task| Some((task.choice(id)?, task)));
                if let Some((choice, task)) = found {
                    task.hear(choice, event, shared);
                }
            });
        }
        let over: Vec<_> = tasks.extract_if(.., |task| task.settle(&mut engine, shared)).collect();
        publish(&mut engine, &tasks, shared);
        over.into_iter().for_each(|task| task.close(shared));
    }
    engine.flush();
    publish(&mut engine, &tasks, shared);
}

fn publish(engine: &mut Engine, tasks: &[Task], shared: &Shared) {
    let (memory, metrics) = (engine.memory_use(), &shared.metrics);
    let replies = || tasks.iter().flat_map(Task::unfinished);
    metrics.set(Metric::Running, replies().filter(|&has_started| has_started).count());
    metrics.set(Metric::Waiting, replies().filter(|&has_started| !has_started).count());
    metrics.set(Metric::StateBytes, memory.state);
    metrics.set(Metric::CheckpointBytes, memory.checkpoints);
    for notice in engine.take_notices() {
        shared.options.log.line(format_args!("note: {notice}"));
    }
}
