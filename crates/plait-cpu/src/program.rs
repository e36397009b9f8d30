//! Runs a schedule.

use std::{ops::Range, time::Instant};

use memmap2::MmapMut;
use plait_plan::{
    DRAFT_STEP_ROWS, Error, HostMemory, Memory, Op, Plan, Program, Result, Settings, Span, Stage,
    StageTimes, State, StateLayout, Value,
};

use crate::{
    CpuOptions,
    buffer::{Buffer, Disjoint, nth, reserve},
    frame::{Arena, Drafted, Frame, Row, Shape},
    kernels::{attention, experts, products, recurrence, row_wise, sparse},
    pool::Pool,
    schedule::Schedule,
    simd::Simd,
    store::{Placement, Store},
    workspace::{Workers, Workspace},
};

pub struct CpuProgram<S: Simd> {
    simd: S,
    plan: Plan,
    /// For steps without drafts, and with them.
    schedules: [Schedule; 2],
    store: Store,
    layout: StateLayout,
    memory: HostMemory,
    arenas: Vec<Arena>,
    values: MmapMut,
    drafted: Drafted,
    draft_entries: MmapMut,
    /// The step's rows that are still being worked on.
    rows: Vec<Row>,
    /// The rows of the path being accepted.
    path: Vec<Row>,
    shape: Shape,
    has_drafts: bool,
    encoded: products::Encoded,
    attention: attention::Scratch,
    experts: experts::Scratch,
    scores: Buffer,
    workers: Workers<S>,
    times: StageTimes,
}

impl<S: Simd> CpuProgram<S> {
    pub fn new(simd: S, plan: &Plan, settings: &Settings, options: &CpuOptions) -> Result<Self> {
        let mut workers = Pool::new(options.threads, || Workspace::new(simd))?;
        let schedules = [false, true].map(|drafts| Schedule::new(plan, drafts));
        let elements = (schedules[0].shared_width * settings.max_rows)
            .max(schedules[1].shared_width * settings.max_rows.min(DRAFT_STEP_ROWS));
        let layout = StateLayout::new(plan, settings);
        let drafted = Drafted::new(plan, &layout);
        let placement = Placement::new(simd, plan, settings.exact, options.stream_experts);
        Ok(Self {
            simd,
            plan: plan.clone(),
            schedules,
            store: placement.pack(simd, plan, &mut workers)?,
            layout,
            memory: HostMemory::default(),
            arenas: Vec::with_capacity(HostMemory::ROOM),
            values: reserve(elements * size_of::<f32>())?,
            draft_entries: reserve(drafted.bytes())?,
            drafted,
            rows: Vec::with_capacity(settings.max_rows),
            path: Vec::with_capacity(DRAFT_STEP_ROWS),
            shape: Shape::default(),
            has_drafts: false,
            encoded: products::Encoded::default(),
            attention: attention::Scratch::default(),
            experts: experts::Scratch::default(),
            scores: Buffer::default(),
            workers,
            times: StageTimes::default(),
        })
    }

    fn schedule(&self) -> &Schedule {
        &self.schedules[usize::from(self.has_drafts)]
    }

    fn find_arenas(&mut self) {
        self.arenas.clear();
        self.arenas
            .extend(self.memory.arenas_mut().iter_mut().map(|arena| Arena(arena.as_mut_ptr())));
    }

    /// Drops the rows that no output is wanted for.
    fn narrow(&mut self) {
        let schedule = &self.schedules[usize::from(self.has_drafts)];
        let wanted = (0..self.rows.len()).filter(|&row| self.rows[row].wanted);
        for &value in &schedule.carried {
            gather(
                &mut self.values,
                self.shape.extent(&self.plan, schedule, value),
                self.plan.width(value),
                wanted.clone(),
            );
        }
        self.rows.retain(|row| row.wanted);
        self.shape.rows = self.rows.len();
    }

    /// Runs some nodes as one job, on the step's rows or else on a path with its own `shape`.
    fn run(&mut self, (nodes, stage): (Range<usize>, Stage), spans: &[Span], path: Option<Shape>) {
        let started = Instant::now();
        let frame = &Frame {
            plan: &self.plan,
            schedule: &self.schedules[usize::from(self.has_drafts)],
            store: &self.store,
            layout: &self.layout,
            spans,
            rows: if path.is_some() { &self.path } else { &self.rows },
            job: nodes,
            values: Disjoint::new(bytemuck::cast_slice_mut(&mut self.values)),
            arenas: &self.arenas,
            shape: path.unwrap_or(self.shape),
            drafted: &self.drafted,
            draft_entries: Disjoint::new(&mut self.draft_entries),
            replaying: path.is_some(),
        };
        let (s, workers, encoded) = (self.simd, &mut self.workers, &mut self.encoded);
        match &frame.node(frame.job.start).op {
            _ if frame.rows.is_empty() => {}
            Op::Linear { .. } => products::run(s, frame, encoded, workers),
            Op::DeltaRule(rule) => recurrence::delta_rule(s, frame, rule, workers),
            Op::Wkv(op) => recurrence::wkv(s, frame, op, workers),
            Op::Select(op) => sparse::select(s, frame, op, &mut self.scores, workers),
            Op::Attention(op) => attention::run(s, frame, op, &mut self.attention, workers),
            Op::Experts(op) => experts::run(s, (frame, op), (encoded, &mut self.experts), workers),
            _ => row_wise::run(s, frame, workers),
        }
        self.times[stage as usize] += started.elapsed();
    }

    fn run_jobs(&mut self, jobs: Range<usize>, spans: &[Span]) {
        for index in jobs {
            let job = &self.schedule().jobs[index];
            self.run((job.nodes.clone(), job.stage), spans, None);
        }
    }
}

/// Moves some ascending `rows` of a value to its front.
fn gather(
    values: &mut [u8],
    extent: Range<usize>,
    width: usize,
    rows: impl Iterator<Item = usize>,
) {
    let values = &mut bytemuck::cast_slice_mut::<u8, f32>(values)[extent];
    for (to, from) in rows.enumerate().filter(|(to, from)| to != from) {
        values.copy_within(nth(from, width), to * width);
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
        for (number, span) in spans.iter().enumerate() {
            self.rows.extend(span.tokens.iter().enumerate().map(|(index, &token)| Row {
                span: number,
                index,
                position: span.position(index),
                token,
                wanted: index + span.wanted >= span.tokens.len(),
            }));
        }
        self.shape = Shape { room: self.rows.len(), first: 0, rows: self.rows.len() };
        self.has_drafts = spans.iter().any(|span| span.parents.is_some());
        self.find_arenas();

        let Schedule { jobs, narrow_from, .. } = self.schedule();
        let (wide, all) = (jobs.partition_point(|job| job.nodes.start < *narrow_from), jobs.len());
        self.run_jobs(0..wide, spans);
        self.narrow();
        self.run_jobs(wide..all, spans);
        Ok(())
    }

    fn replay(&mut self, state: &mut State, span: usize, path: &[usize]) -> Result<()> {
        let first = self.rows.partition_point(|row| row.span < span);
        let (mut tokens, start) = ([0; DRAFT_STEP_ROWS], state.position());
        self.path.clear();
        for (index, &token) in path.iter().enumerate() {
            let row = self
                .rows
                .get(first + token)
                .filter(|_| self.has_drafts)
                .ok_or(Error::NoSuchDraft(token))?;
            self.path.push(Row { span: 0, index, position: start + index, ..*row });
            tokens[index] = row.token;
        }
        let spans = [Span::new(state, &tokens[..path.len()], 0)];
        self.layout.check(&spans)?;
        self.find_arenas();

        let (schedule, rest) =
            (&self.schedules[1], Shape { first, rows: self.rows.len() - first, ..self.shape });
        for &value in &schedule.replayed {
            gather(
                &mut self.values,
                rest.extent(&self.plan, schedule, value),
                self.plan.width(value),
                path.iter().copied(),
            );
        }
        for index in 0..self.plan.nodes().len() {
            let node = &self.plan.nodes()[index];
            if node.op.writes_state() {
                self.run(
                    (index..index + 1, node.stage),
                    &spans,
                    Some(Shape { rows: path.len(), ..rest }),
                );
            }
        }
        Ok(())
    }

    fn output(&self, index: usize) -> &[f32] {
        let value: Value = self.plan.outputs()[index];
        &bytemuck::cast_slice(&self.values)[self.shape.extent(&self.plan, self.schedule(), value)]
    }

    fn take_times(&mut self) -> StageTimes {
        std::mem::take(&mut self.times)
    }
}
