//! Runs a schedule.

use std::{ops::Range, time::Instant};

use memmap2::MmapMut;
use plait_plan::{
    DRAFT_STEP_ROWS, Error, HostMemory, Memory, Op, Plan, Program, Result, Settings, Span, Stage,
    StageTimes, State, StateLayout,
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

/// What a step computes.
#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Plain,
    Drafts,
    Head,
}

/// What each [`Pass`] runs. Without a head, that pass has no nodes.
struct Passes {
    plans: [Plan; 2],
    stores: [Store; 2],
    schedules: [Schedule; 3],
}

impl Passes {
    fn get(&self, pass: Pass) -> (&Plan, &Schedule, &Store) {
        let part = usize::from(pass == Pass::Head);
        (&self.plans[part], &self.schedules[pass as usize], &self.stores[part])
    }
}

pub struct CpuProgram<S: Simd> {
    simd: S,
    passes: Passes,
    /// That of the step in progress, or of the last one.
    pass: Pass,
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
    /// The hidden row that the head's next guess starts from.
    recalled: Vec<f32>,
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
        let head = plan.head().cloned().unwrap_or_default();
        let schedules = [(plan, false), (plan, true), (&head, false)]
            .map(|(plan, drafts)| Schedule::new(plan, drafts));
        let elements = (schedules[0].shared_width * settings.max_rows)
            .max(schedules[1].shared_width * settings.max_rows.min(DRAFT_STEP_ROWS))
            .max(schedules[2].shared_width);
        let layout = StateLayout::new(plan, settings);
        let drafted = Drafted::new(plan, &layout);
        let placement = Placement::new(simd, plan, settings.exact, options.stream_experts);
        let stores = placement.pack(simd, plan, &mut workers)?;
        let hidden = head.outputs().get(1).map_or(0, |&hidden| head.width(hidden));
        Ok(Self {
            simd,
            passes: Passes { plans: [plan.clone(), head], stores, schedules },
            pass: Pass::Plain,
            layout,
            memory: HostMemory::default(),
            arenas: Vec::with_capacity(HostMemory::ROOM),
            values: reserve(elements * size_of::<f32>())?,
            draft_entries: reserve(drafted.bytes())?,
            drafted,
            rows: Vec::with_capacity(settings.max_rows),
            path: Vec::with_capacity(DRAFT_STEP_ROWS),
            shape: Shape::default(),
            recalled: vec![0.0; hidden],
            encoded: products::Encoded::default(),
            attention: attention::Scratch::default(),
            experts: experts::Scratch::default(),
            scores: Buffer::default(),
            workers,
            times: StageTimes::default(),
        })
    }

    fn schedule(&self) -> &Schedule {
        self.passes.get(self.pass).1
    }

    fn output_extent(&self, index: usize) -> Range<usize> {
        let (plan, schedule, _) = self.passes.get(self.pass);
        self.shape.extent(plan, schedule, plan.outputs()[index])
    }

    fn find_arenas(&mut self) {
        self.arenas.clear();
        self.arenas
            .extend(self.memory.arenas_mut().iter_mut().map(|arena| Arena(arena.as_mut_ptr())));
    }

    /// Drops the rows that no output is wanted for.
    fn narrow(&mut self) {
        let (plan, schedule, _) = self.passes.get(self.pass);
        let wanted = (0..self.rows.len()).filter(|&row| self.rows[row].wanted);
        for &value in &schedule.carried {
            gather(
                &mut self.values,
                self.shape.extent(plan, schedule, value),
                plan.width(value),
                wanted.clone(),
            );
        }
        self.rows.retain(|row| row.wanted);
        self.shape.rows = self.rows.len();
    }

    /// Runs some nodes as one job, on the step's rows or else on a path with its own `shape`.
    fn run(&mut self, (nodes, stage): (Range<usize>, Stage), spans: &[Span], path: Option<Shape>) {
        let started = Instant::now();
        let (plan, schedule, store) = self.passes.get(self.pass);
        let frame = &Frame {
            plan,
            schedule,
            store,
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
            recalled: &self.recalled,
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
        let has_drafts = spans.iter().any(|span| span.parents.is_some());
        self.pass = if has_drafts { Pass::Drafts } else { Pass::Plain };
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
                .filter(|_| self.pass == Pass::Drafts)
                .ok_or(Error::NoSuchDraft(token))?;
            self.path.push(Row { span: 0, index, position: start + index, ..*row });
            tokens[index] = row.token;
        }
        let spans = [Span::new(state, &tokens[..path.len()], 0)];
        self.layout.check(&spans)?;
        self.find_arenas();

        let (plan, schedule, _) = self.passes.get(Pass::Drafts);
        let rest = Shape { first, rows: self.rows.len() - first, ..self.shape };
        for &value in &schedule.replayed {
            gather(
                &mut self.values,
                rest.extent(plan, schedule, value),
                plan.width(value),
                path.iter().copied(),
            );
        }
        for index in 0..plan.nodes().len() {
            let node = &self.passes.plans[0].nodes()[index];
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

    /// Only the last token is computed: the earlier ones' entries are still among the drafted.
    fn compute_head(&mut self, chain: &Span) -> Result<&[f32]> {
        let spans = std::slice::from_ref(chain);
        // The kernels follow this state's blocks, and would write to them but for a draft.
        self.layout.check(spans)?;
        let head = self.passes.plans[0].head().filter(|_| chain.parents.is_some());
        let (head, index) = (head.ok_or(Error::NoHead)?, chain.tokens.len() - 1);
        if index == 0 {
            let registers = bytemuck::cast_slice(self.memory.bytes(chain.state.registers()));
            self.recalled.copy_from_slice(&registers[self.layout.register(head.recalled())]);
        }
        let (position, token) = (head.guess_position(chain, index), chain.tokens[index]);
        self.rows.clear();
        self.rows.push(Row { span: 0, index, position, token, wanted: true });
        (self.shape, self.pass) = (Shape { room: 1, first: 0, rows: 1 }, Pass::Head);
        self.find_arenas();
        self.run_jobs(0..self.schedule().jobs.len(), spans);
        let hidden = self.output_extent(1);
        self.recalled.copy_from_slice(&bytemuck::cast_slice(&self.values)[hidden]);
        Ok(self.output(0))
    }

    fn output(&self, index: usize) -> &[f32] {
        &bytemuck::cast_slice(&self.values)[self.output_extent(index)]
    }

    fn take_times(&mut self) -> StageTimes {
        std::mem::take(&mut self.times)
    }
}
