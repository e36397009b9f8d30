//! Runs a schedule.

use std::time::Instant;

use memmap2::MmapMut;
use plait_plan::{
    HostMemory, Memory, Op, Plan, Program, Result, Settings, Span, StageTimes, StateLayout, Value,
};

use crate::{
    CpuOptions,
    buffer::{Disjoint, nth, reserve},
    frame::{Arena, Frame, Row, extent},
    kernels::{attention, delta_rule, experts, products, row_wise},
    pool::Pool,
    schedule::{Kind, Schedule},
    simd::Simd,
    store::{Placement, Store},
    workspace::{Workers, Workspace},
};

pub struct CpuProgram<S: Simd> {
    simd: S,
    plan: Plan,
    schedule: Schedule,
    store: Store,
    layout: StateLayout,
    memory: HostMemory,
    arenas: Vec<Arena>,
    /// Those that the next job works on.
    rows: Vec<Row>,
    values: MmapMut,
    encoded: products::Encoded,
    attention: attention::Scratch,
    experts: experts::Scratch,
    workers: Workers<S>,
    times: StageTimes,
}

impl<S: Simd> CpuProgram<S> {
    pub fn new(simd: S, plan: &Plan, settings: &Settings, options: &CpuOptions) -> Result<Self> {
        for node in plan.nodes() {
            if let Op::Sum(_)
            | Op::Mix(_)
            | Op::Sinkhorn(_)
            | Op::Wkv(_)
            | Op::Pool(_)
            | Op::Select(_) = node.op
            {
                return Err(plait_plan::Error::Device(
                    "the CPU has no kernels for this model".into(),
                ));
            }
        }
        let mut workers = Pool::new(options.threads, || Workspace::new(simd))?;
        let schedule = Schedule::new(plan);
        Ok(Self {
            simd,
            plan: plan.clone(),
            values: reserve(schedule.shared_width * settings.max_rows * size_of::<f32>())?,
            schedule,
            store: Placement::new(simd, plan, settings.exact, options.stream_experts).pack(
                simd,
                plan,
                &mut workers,
            )?,
            layout: StateLayout::new(plan, settings),
            memory: HostMemory::default(),
            arenas: Vec::with_capacity(HostMemory::ROOM),
            rows: Vec::with_capacity(settings.max_rows),
            encoded: products::Encoded::default(),
            attention: attention::Scratch::default(),
            experts: experts::Scratch::default(),
            workers,
            times: StageTimes::default(),
        })
    }

    fn extent(&self, value: Value) -> std::ops::Range<usize> {
        let (place, width) = (self.schedule.places[value.0], self.plan.width(value));
        extent(place, width, self.rows.len(), self.layout.settings().max_rows)
    }

    /// Drops the rows that no output is wanted for.
    fn narrow(&mut self) {
        for &value in &self.schedule.carried {
            let (extent, width) = (self.extent(value), self.plan.width(value));
            let values = &mut bytemuck::cast_slice_mut::<u8, f32>(&mut self.values)[extent];
            let wanted = (0..self.rows.len()).filter(|&row| self.rows[row].wanted);
            for (to, from) in wanted.enumerate().filter(|(to, from)| to != from) {
                values.copy_within(nth(from, width), to * width);
            }
        }
        self.rows.retain(|row| row.wanted);
    }

    fn run_job(&mut self, job: usize, spans: &[Span]) {
        let (job, started) = (&self.schedule.jobs[job], Instant::now());
        let frame = &Frame {
            plan: &self.plan,
            schedule: &self.schedule,
            store: &self.store,
            layout: &self.layout,
            spans,
            rows: &self.rows,
            job: job.nodes.clone(),
            values: Disjoint::new(bytemuck::cast_slice_mut(&mut self.values)),
            arenas: &self.arenas,
        };
        let (s, workers, encoded) = (self.simd, &mut self.workers, &mut self.encoded);
        match (job.kind, &frame.node(job.nodes.start).op) {
            (Kind::Products, _) => products::run(s, frame, encoded, workers),
            (_, Op::DeltaRule(rule)) => delta_rule::run(s, frame, rule, workers),
            (_, Op::Attention(op)) => attention::run(s, frame, op, &mut self.attention, workers),
            (_, Op::Experts(op)) => {
                experts::run(s, (frame, op), (encoded, &mut self.experts), workers)
            }
            _ => row_wise::run(s, frame, workers),
        }
        self.times[job.stage as usize] += started.elapsed();
    }
}

impl<S: Simd> Program for CpuProgram<S> {
    fn storage(&mut self) -> (&StateLayout, &mut dyn Memory) {
        (&self.layout, &mut self.memory)
    }

    fn compute(&mut self, spans: &[Span]) -> Result<()> {
        // The kernels follow these states' blocks without further checks.
        self.layout.check(spans)?;
        self.rows.clear();
        for (index, span) in spans.iter().enumerate() {
            self.rows.extend(span.tokens.iter().enumerate().map(|(offset, &token)| Row {
                span: index,
                position: span.state.position() + offset,
                token,
                wanted: offset + span.wanted >= span.tokens.len(),
            }));
        }
        self.arenas.clear();
        self.arenas
            .extend(self.memory.arenas_mut().iter_mut().map(|arena| Arena(arena.as_mut_ptr())));

        let Schedule { ref jobs, narrow_from, .. } = self.schedule;
        let (wide, all) = (jobs.partition_point(|job| job.nodes.start < narrow_from), jobs.len());
        if !self.rows.is_empty() {
            (0..wide).for_each(|job| self.run_job(job, spans));
        }
        self.narrow();
        if !self.rows.is_empty() {
            (wide..all).for_each(|job| self.run_job(job, spans));
        }
        Ok(())
    }

    fn output(&self, index: usize) -> &[f32] {
        &bytemuck::cast_slice(&self.values)[self.extent(self.plan.outputs()[index])]
    }

    fn take_times(&mut self) -> StageTimes {
        std::mem::take(&mut self.times)
    }
}
