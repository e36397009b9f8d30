//! One step for all requests: admit, share out the rows, compute, and take the results.

use std::{
    thread,
    time::{Duration, Instant},
};

use arrayvec::ArrayVec;
use plait_plan::{DRAFT_STEP_ROWS, Span, State};
use plait_text::shared_prefix;

use crate::{
    Engine, Error, Event, Finish, RequestId, Result,
    checkpoints::{Marks, Odds, WORTH_A_STOP, fork_at},
    job::{Job, Listener, Turn},
    logits::Logits,
    setup::MOST_RUNNING,
};

/// The most prompt tokens in a step while others are waiting for their next token.
const PREFILL_BESIDE_DECODE: usize = 32;
const PREFILL_BESIDE_DECODE_ON_GPU: usize = 512;

impl Engine {
    /// Computes one step for all requests together, and tells `listener` what came of it. Returns
    /// whether there is more to do: unfinished requests, or checkpoints to write to disk.
    pub fn step(&mut self, mut listener: impl FnMut(RequestId, Event)) -> bool {
        let was_idle = self.jobs.is_empty();
        self.reclaim();
        self.admit(&mut listener);
        let is_decode_only = self.share_rows();
        if let Err(error) = self.compute(is_decode_only, &mut listener) {
            // The device failed, and nothing says on whose rows.
            for job in self.jobs.iter_mut().filter(|job| job.turn.rows > 0) {
                job.outcome = Some(Err(Error::Step(error.to_string())));
            }
        }
        while let Some(index) = self.jobs.iter().position(|job| job.outcome.is_some()) {
            let Job { id, usage, .. } = self.jobs[index];
            match self.retire(index) {
                Some(Ok(finish)) => listener(id, Event::Finished(finish, usage)),
                Some(Err(error)) => listener(id, Event::Failed(error)),
                None => unreachable!("it has an outcome"),
            }
        }
        let disk = self.checkpoints.disk.as_mut();
        let disk = disk.filter(|disk| self.jobs.is_empty() || !disk.can_wait());
        let is_writing = disk.is_some_and(|disk| disk.pump(&mut *self.program));
        if is_writing && was_idle {
            // Otherwise the caller's loop would spin while the disk works.
            thread::sleep(Duration::from_micros(200));
        }
        is_writing || !self.jobs.is_empty()
    }

    /// Runs the oldest requests that fit in memory together, and pauses the rest.
    fn admit(&mut self, tell: Listener) {
        let (layout, mut bytes) = (self.program.storage().0, 0_usize);
        let fits = |job: &&Job| {
            let tokens = self.setup.context().min(job.tokens.len() + DRAFT_STEP_ROWS);
            bytes = bytes.saturating_add(layout.bytes_for(tokens));
            bytes <= self.checkpoints.room()
        };
        let running = self.jobs.iter().take(self.setup.most_running()).take_while(fits).count();
        for index in (0..self.jobs.len()).rev().take_while(|&index| index >= running) {
            self.jobs[index].usage.pauses += usize::from(self.jobs[index].state.is_some());
            self.jobs[index].outcome = self.shelve(index).err().map(Err);
        }
        for index in 0..running {
            if self.jobs[index].state.is_none() {
                self.jobs[index].outcome = self.start_somehow(index).err().map(Err);
            }
            let job = &mut self.jobs[index];
            if job.state.is_some() && !std::mem::replace(&mut job.has_started, true) {
                job.usage.cached = job.position();
                tell(job.id, Event::Started(job.usage));
            }
        }
    }

    fn start_somehow(&mut self, index: usize) -> Result<()> {
        while let Err(error) = self.start(index) {
            if !self.checkpoints.relieve(&error, &mut *self.program)? {
                return Err(error);
            }
        }
        Ok(())
    }

    /// Gives a job the state that leaves it least to read, unless another job is about to have a
    /// better one.
    fn start(&mut self, index: usize) -> Result<()> {
        let program = &mut *self.program;
        let registers = program.storage().0.register_bytes();
        self.checkpoints.make_room(registers, program)?;
        let tokens = self.jobs[index].skippable();
        let mut found = self.checkpoints.find(tokens, program);
        let others = self.jobs.iter().enumerate().filter_map(|(index, other)| {
            let state = other.state.as_ref()?;
            Some((shared_prefix(tokens, other.skippable()), index, state))
        });
        let layout = program.storage().0;
        let usable = others.clone().filter(|&(shared, _, state)| {
            shared > state.position() || state.can_rewind(shared, layout)
        });
        let leader = usable.max_by_key(|&(shared, _, state)| (shared, state.position()));
        let closest = others.map(|(shared, ..)| shared).max().unwrap_or(0);
        if closest > found.matched {
            (found.matched, found.goes_on) = (closest, true);
        }
        let (state, miss) = match leader.filter(|best| best.0 >= found.position + WORTH_A_STOP) {
            Some((shared, leader, state)) if state.position() < shared => {
                self.jobs[leader].marks.add(shared);
                return Ok(());
            }
            Some((shared, _, state)) => {
                (fork_at(state, shared, program)?, self.checkpoints.explain(tokens, &found, shared))
            }
            None => self.checkpoints.resume(tokens, &found, program)?,
        };
        let job = &mut self.jobs[index];
        if !job.has_started {
            job.usage.miss = miss;
        }
        self.set_off(index, state, found.matched);
        Ok(())
    }

    /// Lets a job read on from `state`, given where it `parted` from earlier texts.
    pub(crate) fn set_off(&mut self, index: usize, state: State, parted: usize) {
        let job = &mut self.jobs[index];
        if self.checkpoints.need_marks() {
            job.marks = Marks::new(state.position(), job.tokens.len(), &job.boundaries, parted);
        }
        job.state = Some(state);
    }

    /// Gives a row to each job that is decoding, and shares the others evenly among prompts, so
    /// that neither a reply nor a short prompt waits for a long one. Says if no prompt got any.
    fn share_rows(&mut self) -> bool {
        let (mut decoding, mut reading) = (0, 0);
        for job in &mut self.jobs {
            job.turn = Turn { rows: usize::from(job.is_decoding()), ..Turn::default() };
            decoding += job.turn.rows;
            reading += usize::from(job.readable() > job.turn.rows);
        }
        let mut left = self.setup.step_rows() - decoding;
        if decoding > 0 {
            let is_fast = self.setup.multiplies_on_gpu();
            left = left.min(if is_fast {
                PREFILL_BESIDE_DECODE_ON_GPU
            } else {
                PREFILL_BESIDE_DECODE
            });
        }
        // The second round hands out what short prompts did not need.
        for share in [left / reading.max(1), left] {
            for job in &mut self.jobs {
                let rows = (job.readable() - job.turn.rows).min(share).min(left);
                job.turn.rows += rows;
                left -= rows;
            }
        }
        reading == 0
    }

    /// Lets the decoding jobs guess ahead, in the rows that a step with drafts has to spare.
    fn draft(&mut self) {
        let mut rows = self.rows();
        let (mut waiting, limit) = (rows, DRAFT_STEP_ROWS.min(self.setup.step_rows()));
        for job in self.jobs.iter_mut().filter(|job| job.turn.rows > 0) {
            let most = job.draftable().min(1 + limit.saturating_sub(rows) / waiting);
            waiting -= 1;
            let Job { slot, tokens, state: Some(state), sampler, .. } = job else { continue };
            if most > 1 {
                let program = &mut *self.program;
                rows -= 1;
                match self.speculator.propose(slot, tokens, state, program, sampler, most, rows) {
                    Ok(()) => job.turn = Turn::proposed(slot.tokens().len()),
                    Err(error) => (job.turn, job.outcome) = (Turn::default(), Some(Err(error))),
                }
                rows += job.turn.rows;
            }
        }
    }

    fn rows(&self) -> usize {
        self.jobs.iter().map(|job| job.turn.rows).sum()
    }

    fn compute(&mut self, is_decode_only: bool, tell: Listener) -> Result<()> {
        if self.rows() == 0 {
            return Ok(());
        }
        let layout = self.program.storage().0;
        let rows = self.jobs.iter().map(|job| job.turn.rows).filter(|&rows| rows > 0);
        let growth = rows.map(|rows| layout.growth_bytes(rows.max(DRAFT_STEP_ROWS))).sum();
        self.checkpoints.make_room(growth, &mut *self.program)?;
        if is_decode_only {
            self.draft();
        }
        let started = Instant::now();
        let mut spans: ArrayVec<Span, MOST_RUNNING> =
            self.jobs.iter_mut().filter_map(Job::span).collect();
        while let Err(error) = self.program.step(&mut spans).map_err(Error::from) {
            if !self.checkpoints.relieve(&error, &mut *self.program)? {
                return Err(error);
            }
        }
        drop(spans);
        let mut first_row = 0;
        for index in 0..self.jobs.len() {
            if let Err(error) = self.take_turn(index, first_row, tell) {
                self.jobs[index].outcome = Some(Err(error));
            }
            first_row += self.jobs[index].turn.wanted;
        }
        if is_decode_only {
            self.speculator.timed(self.rows(), started.elapsed());
        }
        Ok(())
    }

    /// Acts on one job's rows of the step's logits.
    fn take_turn(&mut self, index: usize, first_row: usize, tell: Listener) -> Result<()> {
        let (job, program) = (&mut self.jobs[index], &mut *self.program);
        let Turn { rows: 1.., wanted, drafts, proposed, keeps } = job.turn else { return Ok(()) };
        let logits = Logits::of(program).rows(first_row..first_row + wanted, self.setup.vocabulary);
        job.count();
        let unread = job.tokens.len() - job.position();
        if unread > 0 && !drafts {
            tell(job.id, Event::Reading(unread));
            if let (Some(odds), Some(state), true) = (keeps, &job.state, logits.are_finite()) {
                self.checkpoints.keep(&job.tokens, state, odds, program)?;
            }
            return Ok(());
        }
        let last = job.verify(logits, &self.setup, tell)?;
        if let Some(state) = job.state.as_mut().filter(|_| drafts) {
            program.accept(state, last)?;
        }
        if proposed {
            self.speculator.observe(&mut job.slot, last);
        }
        Ok(())
    }

    /// Takes a job's state from it, and keeps its work as a checkpoint if that is sound.
    fn shelve(&mut self, index: usize) -> Result<()> {
        let (job, program) = (&mut self.jobs[index], &mut *self.program);
        let Some(mut state) = job.state.take() else { return Ok(()) };
        let position = state.position();
        let mut keep = || {
            let is_sound = match job.outcome {
                _ if position == 0 || !self.checkpoints.are_kept() => false,
                Some(Err(_)) => false,
                _ if job.turn.wanted > 0 && job.turn.keeps.is_none() => true,
                // Its last step gave no logits to judge it by.
                _ => {
                    program.step(&mut [Span::new(&mut state, &job.tokens[position..][..1], 1)])?;
                    Logits::of(program).are_finite()
                }
            };
            if is_sound {
                self.checkpoints.keep(&job.tokens, &state, Odds::Good, program)
            } else {
                Ok(())
            }
        };
        let kept = keep();
        program.release(state)?;
        kept
    }

    /// Removes a job, and gives its outcome if it has one.
    pub(crate) fn retire(&mut self, index: usize) -> Option<Result<Finish>> {
        let shelved = self.shelve(index);
        let Job { slot, tokens, outcome, .. } = self.jobs.remove(index);
        self.speculator.end(slot, &tokens);
        outcome.map(|outcome| shelved.and(outcome))
    }
}

#[cfg(test)]
mod tests;
