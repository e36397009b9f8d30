//! Cuts a step into passes, runs them, and gathers their outputs.

use std::{ops::Range, time::Duration};

use plait_plan::{
    Block, DRAFT_STEP_ROWS, Error, Host, LogId, Memory, Op, Plan, Program, Result, Settings, Span,
    StageTimes, State, StateLayout,
};

use crate::{
    GpuOptions,
    blueprint::{self, Blueprint},
    device::{Device, HostBuffer, KernelCache},
    graph::{Graph, Mode, Node, Part, Task},
    heap::Heap,
    script::{Kind, Scripts},
    tables::{Move, Shape, Tables, address},
    trace::Buffer,
    weights::Weights,
};

/// From this many rows on, NVIDIA's library is faster than reading packed weights.
const LIBRARY_ROWS: usize = 192;
/// The longest side of a grid that every device allows.
const MOST_ROWS: usize = 65_535;
const FIRST_TABLE_BYTES: usize = 1 << 20;

/// Some rows of a pass, and the first of the step's output rows that they become.
type Wanted = Vec<(Range<usize>, usize)>;

pub struct GpuProgram {
    plan: Plan,
    blueprint: Blueprint,
    scripts: Scripts,
    heap: Heap,
    tables: Tables,
    /// The sizes of the two buffers that grow.
    table_bytes: usize,
    clocks: usize,
    host: Option<Box<dyn Host>>,
    /// Where a head keeps its hidden row between guesses.
    head_registers: Option<Block>,
    /// The first row of each span of the last step, if that was one pass.
    first_rows: Vec<usize>,
    /// Each output and then the peaks, with the number of words that the last step gave it.
    outputs: Vec<(HostBuffer, usize)>,
    times: StageTimes,
}

impl GpuProgram {
    pub fn new(
        plan: &Plan,
        settings: &Settings,
        options: &GpuOptions,
        host: Option<Box<dyn Host>>,
    ) -> Result<Self> {
        if settings.max_rows > MOST_ROWS {
            return Err(Error::StepTooLarge { rows: settings.max_rows, limit: MOST_ROWS });
        }
        let (adapter, hosted) = (&options.adapter, |op: &Op| host.as_ref()?.find(op));
        let mut device = adapter.open()?;
        let mut weights = Weights::new(blueprint::ops(plan).filter(|op| hosted(op).is_none()));
        let allocate = |device: &mut dyn Device, (buffer, bytes): (Buffer, usize)| {
            // Kernels count the words of a buffer in 32 bits, except for state's and weights'.
            let limit = adapter.largest_buffer.min(if buffer == Buffer::Work {
                4 << 32
            } else {
                usize::MAX
            });
            if bytes > limit {
                let what = if buffer == Buffer::Work { "a step of this size" } else { "a matrix" };
                let problem = format!("{what} needs a buffer of {bytes} bytes");
                return Err(Error::Device(format!("{problem}, but the GPU allows only {limit}")));
            }
            device.allocate(buffer, bytes)
        };
        weights.arenas().try_for_each(|arena| allocate(&mut *device, arena))?;
        weights.send(&*device)?;
        let blueprint = Blueprint::new(plan, settings, adapter.traits, &weights, &hosted);
        for buffer in blueprint.buffers().chain([(Buffer::Tables, FIRST_TABLE_BYTES)]) {
            allocate(&mut *device, buffer)?;
        }
        device.write(Buffer::Constants, 0, bytemuck::cast_slice(&blueprint.constants.words))?;

        let layout = &blueprint.layout;
        let logs = (0..plan.logs().len()).map(|log| layout.log(LogId(log)));
        let drafts: Vec<usize> =
            logs.map(|(log, format)| DRAFT_STEP_ROWS * format.entry_bytes(log.width)).collect();
        let head = plan.head().map(|_| layout.register_bytes());
        let aside: usize = drafts.iter().chain(&head).map(|bytes| bytes + 64).sum();
        let bytes =
            (options.state_bytes / 8 * 9).saturating_add(aside + 4096).min(adapter.largest_buffer);
        let mut heap = Heap::new(device, bytes / 64 * 64)?;
        let drafts =
            drafts.into_iter().map(|bytes| heap.set_aside(bytes)).collect::<Result<_>>()?;
        Ok(Self {
            plan: plan.clone(),
            scripts: Scripts::new(KernelCache::new(options)),
            head_registers: head.map(|bytes| heap.set_aside(bytes)).transpose()?,
            tables: Tables::new(drafts),
            table_bytes: FIRST_TABLE_BYTES,
            clocks: 0,
            first_rows: Vec::new(),
            outputs: (0..=plan.outputs().len())
                .map(|_| (Box::new(Vec::new()) as HostBuffer, 0))
                .collect(),
            times: StageTimes::default(),
            blueprint,
            heap,
            host,
        })
    }

    /// Sends the tables and runs a script.
    fn run(&mut self, kind: Kind) -> Result<()> {
        self.heap.check()?;
        self.scripts.get(kind, &self.blueprint, &mut *self.heap.device)?;
        if self.scripts.clocks > self.clocks {
            self.read_clocks()?;
            self.clocks = 2 * self.scripts.clocks;
            self.heap.device.allocate(Buffer::Clock, 8 * self.clocks)?;
            self.heap.device.clear(Buffer::Clock, 0, 8 * self.clocks)?;
        }
        let (device, (words, mut shape)) = (&mut *self.heap.device, self.tables.finish());
        if size_of_val(words) > self.table_bytes {
            device.allocate(Buffer::Tables, 2 * size_of_val(words))?;
            self.table_bytes = 2 * size_of_val(words);
        }
        device.write(Buffer::Tables, 0, bytemuck::cast_slice(words))?;
        let (graph, repeats) = (kind.graph(&self.blueprint), !matches!(kind, Kind::Many(_)));
        if repeats {
            shape = Shape { longest: 0, ..shape };
        }
        for segment in &self.scripts.all[&kind].segments {
            if !segment.commands.is_empty() {
                device.run(segment.id, &segment.commands, shape, repeats)?;
            }
            let (Some(node), Some(host)) =
                (segment.hosted.map(|node| &graph.nodes[node]), &mut self.host)
            else {
                continue;
            };
            let Task::Hosted(number) = node.task else {
                unreachable!("a segment ends at a hosted node")
            };
            let sources = node.inputs.iter().map(|&input| &graph.nodes[input]);
            let mut inputs: Vec<Vec<f32>> =
                sources.clone().map(|input| vec![0.0; shape.rows * input.width]).collect();
            let parts = sources.zip(&mut inputs).flat_map(|(input, rows)| pieces(input, 0, rows));
            device.read(Buffer::Work, &mut parts.collect::<Vec<_>>())?;
            let inputs: Vec<&[f32]> = inputs.iter().map(Vec::as_slice).collect();
            let rows = host.compute(number, &self.tables.tokens, &inputs)?;
            for (offset, words) in extents(node, 0..shape.rows) {
                device.write(Buffer::Work, offset, bytemuck::cast_slice(&rows[words]))?;
            }
        }
        Ok(())
    }

    /// Makes room for the outputs of a graph.
    fn expect(&mut self, rows: usize, part: Part) -> Result<()> {
        let graph = Kind::Few(part, 0).graph(&self.blueprint);
        for (index, (buffer, len)) in self.outputs.iter_mut().enumerate() {
            *len = graph.outputs.get(index).map_or(0, |&output| rows * graph.nodes[output].width);
            if *len > buffer.len() {
                *buffer =
                    self.heap.device.host_buffer(len.next_power_of_two().min(*len + (16 << 20)))?;
            }
        }
        Ok(())
    }

    /// Runs the tables' few rows, and fetches the wanted ones' outputs.
    fn run_few(&mut self, part: Part, wanted: &Wanted) -> Result<()> {
        let kind = Kind::few(part, self.tables.tokens.len(), self.blueprint.traits);
        self.run(kind)?;
        let (graph, mut parts) = (kind.graph(&self.blueprint), Vec::new());
        for (&output, (buffer, _)) in graph.outputs.iter().zip(&mut self.outputs) {
            let (node, mut rest, mut done) = (&graph.nodes[output], &mut buffer[..], 0);
            for (rows, first) in wanted {
                let (_, later) = rest.split_at_mut((first - done) * node.width);
                let (own, later) = later.split_at_mut(rows.len() * node.width);
                parts.extend(pieces(node, rows.start, own));
                (rest, done) = (later, first + rows.len());
            }
        }
        if parts.is_empty() { Ok(()) } else { self.heap.device.read(Buffer::Work, &mut parts) }
    }

    /// Runs some tokens of some spans, which come with their first output row, as one pass of few.
    fn pass_of_few(&mut self, part: Part, spans: &[(&Span, Range<usize>, usize)]) -> Result<()> {
        let (mut wanted, mut first) = (Wanted::new(), 0);
        for (span, tokens, output) in spans {
            self.tables.add_span(first, span, tokens.clone());
            let unwanted = span.tokens.len() - span.wanted;
            let (start, end) = (tokens.start.max(unwanted), first + tokens.len());
            let (rows, output) = (first + start - tokens.start..end, output + start - unwanted);
            match wanted.last_mut() {
                _ if rows.is_empty() => {}
                Some((last, at)) if last.end == rows.start && *at + last.len() == output => {
                    last.end = end
                }
                _ => wanted.push((rows, output)),
            }
            first = end;
        }
        self.run_few(part, &wanted)
    }

    /// Runs whole spans through the prefix, and then their wanted rows through the suffix.
    fn pass_of_many(&mut self, spans: &[(&Span, Range<usize>, usize)]) -> Result<()> {
        let rows = spans.iter().map(|(_, tokens, _)| tokens.len()).sum();
        let has_library = self.blueprint.graph(Part::Prefix, Mode::Library).is_some();
        let kind = Kind::Many(if has_library && rows >= LIBRARY_ROWS {
            Mode::Library
        } else {
            Mode::Many
        });
        self.tables.begin(rows);
        // For each wanted row: its span's number, its index there, and its row in the pass.
        let (mut first, mut wanted) = (0, Vec::new());
        for (number, (span, tokens, _)) in spans.iter().enumerate() {
            self.tables.add_span(first, span, tokens.clone());
            wanted.extend(
                (tokens.end - span.wanted..tokens.end).map(|index| (number, index, first + index)),
            );
            first += tokens.len();
        }
        self.run(kind)?;
        for batch in wanted.chunks(DRAFT_STEP_ROWS) {
            self.tables.begin(batch.len());
            let graphs: [&Graph; 2] =
                [kind, Kind::Few(Part::Suffix, 0)].map(|kind| kind.graph(&self.blueprint));
            for (&from, &to) in graphs[0].carried.iter().zip(&graphs[1].carried) {
                let (from, to) = (graphs[0].nodes[from].rows(), graphs[1].nodes[to].rows());
                for (index, &(_, _, row)) in batch.iter().enumerate() {
                    let [source, target] =
                        [from.start + row * from.stride, to.start + index * to.stride];
                    self.tables.add_move(Move::new(4 * source, 4 * target, 4 * to.stride));
                }
            }
            let parts = batch.chunk_by(|a, b| a.0 == b.0).map(|rows| {
                let (number, index, _) = rows[0];
                (spans[number].0, index..index + rows.len(), spans[number].2)
            });
            self.pass_of_few(Part::Suffix, &parts.collect::<Vec<_>>())?;
        }
        Ok(())
    }

    /// Adds what the clocks say to the times, and resets them.
    fn read_clocks(&mut self) -> Result<()> {
        if self.clocks == 0 || !self.blueprint.traits.target.has_clocks() {
            return Ok(());
        }
        let mut clocks = vec![0_u64; self.clocks];
        self.heap.device.read(Buffer::Clock, &mut [(0, bytemuck::cast_slice_mut(&mut clocks))])?;
        for script in self.scripts.all.values() {
            // The last launch has none after it to say when it ended.
            let own = clocks.get(script.first_clock..script.first_clock + script.launches.len());
            for (pair, &stage) in own.unwrap_or_default().windows(2).zip(&script.launches) {
                // A pass that failed half way leaves nonsense.
                let nanoseconds = u64::try_from(pair[1].wrapping_sub(pair[0]).cast_signed());
                self.times[stage as usize] += Duration::from_nanos(nanoseconds.unwrap_or(0));
            }
        }
        self.heap.device.clear(Buffer::Clock, 0, 8 * self.clocks)
    }
}

/// Where some rows of a node lie in the work, in bytes, and which of their words lie there.
fn extents(node: &Node, rows: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
    let (place, width) = (node.rows(), node.width);
    let together = if place.stride == width { rows.len().max(1) } else { 1 };
    let firsts = rows.step_by(together).zip((0..).step_by(together * width));
    firsts.map(move |(row, word)| {
        (4 * (place.start + row * place.stride), word..word + together * width)
    })
}

/// Cuts the room for a node's rows from `first` on by where they lie in the work.
fn pieces<'a>(node: &Node, first: usize, mut room: &'a mut [f32]) -> Vec<(usize, &'a mut [u8])> {
    let extents = extents(node, first..first + room.len() / node.width);
    let mut take =
        |len| bytemuck::cast_slice_mut(room.split_off_mut(..len).expect("it has room for each"));
    extents.map(|(offset, words)| (offset, take(words.len()))).collect()
}

impl Program for GpuProgram {
    fn storage(&mut self) -> (&StateLayout, &mut dyn Memory) {
        (&self.blueprint.layout, &mut self.heap)
    }

    fn compute(&mut self, spans: &[Span]) -> Result<()> {
        // The kernels follow these states' blocks without further checks.
        self.blueprint.layout.check(spans)?;
        let (mut rows, mut wanted, mut all) = (0, 0, Vec::new());
        self.first_rows.clear();
        for span in spans {
            self.first_rows.push(rows);
            all.push((span, 0..span.tokens.len(), wanted));
            (rows, wanted) = (rows + span.tokens.len(), wanted + span.wanted);
        }
        self.expect(wanted, Part::Whole)?;
        let (few, many): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|own| rows <= DRAFT_STEP_ROWS || own.1.len() == 1);
        for spans in few.chunks(DRAFT_STEP_ROWS) {
            self.tables.begin(spans.iter().map(|(_, tokens, _)| tokens.len()).sum());
            self.pass_of_few(Part::Whole, spans)?;
        }
        if many.is_empty() { Ok(()) } else { self.pass_of_many(&many) }
    }

    fn replay(&mut self, state: &mut State, span: usize, path: &[usize]) -> Result<()> {
        let first = self.first_rows.get(span).ok_or(Error::NoSuchDraft(0))?;
        let (rows, registers) =
            (path.iter().map(|index| first + index), address(state.registers()));
        self.tables.begin(0);
        self.tables.add_run(rows.clone(), registers, registers);
        for log in (0..self.tables.drafts.len()).map(LogId) {
            for (position, row) in (state.position()..).zip(rows.clone()) {
                if let Some(index) = self.blueprint.layout.log(log).0.written_by(position) {
                    let (entry, drafts) = (state.entry(log, index), self.tables.drafts[log.0]);
                    self.tables.add_move(Move::new(
                        drafts.offset + row * entry.bytes,
                        entry.offset,
                        entry.bytes,
                    ));
                }
            }
        }
        self.run(Kind::Replay)
    }

    /// Only the last token is computed: the earlier ones' entries are still among the drafted.
    fn compute_head(&mut self, chain: &Span) -> Result<&[f32]> {
        self.blueprint.layout.check(std::slice::from_ref(chain))?;
        let (head, kept) = self.plan.head().zip(self.head_registers).ok_or(Error::NoHead)?;
        let last = chain.tokens.len() - 1;
        let recalled = if last == 0 { chain.state.registers() } else { kept };
        self.tables.begin(1);
        self.tables.add_guess(
            chain,
            head.guess_position(chain, last),
            address(recalled),
            address(kept),
        );
        self.expect(1, Part::Head)?;
        self.run_few(Part::Head, &vec![(0..1, 0)])?;
        Ok(self.output(0))
    }

    fn output(&self, index: usize) -> &[f32] {
        let (buffer, len) = &self.outputs[index];
        &buffer[..*len]
    }

    fn peaks(&self) -> Option<&[f32]> {
        Some(self.output(self.outputs.len() - 1)).filter(|peaks| !peaks.is_empty())
    }

    fn take_times(&mut self) -> StageTimes {
        // If the device has failed, the next step says so.
        let _ = self.read_clocks();
        std::mem::take(&mut self.times)
    }
}
