//! Every graph of a program, and the buffers that they need.

use plait_plan::{DRAFT_STEP_ROWS, Op, Plan, Settings, StateLayout};

use crate::{
    constants::Constants,
    device::Traits,
    graph::{Graph, Ingredients, Mode, Part},
    kernels::Setting,
    trace::Buffer,
    weights::Weights,
};

/// The operations of a plan and of its head.
pub fn ops(plan: &Plan) -> impl Iterator<Item = &Op> {
    [plan].into_iter().chain(plan.head()).flat_map(Plan::nodes).map(|node| &node.op)
}

pub struct Blueprint {
    pub layout: StateLayout,
    pub traits: Traits,
    pub constants: Constants,
    graphs: Vec<(Part, Graph)>,
}

impl Blueprint {
    pub fn new(
        plan: &Plan,
        settings: &Settings,
        traits: Traits,
        weights: &Weights,
        hosted: &dyn Fn(&Op) -> Option<usize>,
    ) -> Self {
        let (layout, mut constants) = (crate::state_layout(plan, settings), Constants::default());
        let from = Ingredients { layout: &layout, traits, weights, hosted };
        let mut graph = |plan, part, mode, start| {
            (part, Graph::new(plan, (part, mode), &from, &mut constants, start))
        };
        let mut graphs = vec![graph(plan, Part::Whole, Mode::Few, 0)];
        graphs.extend(plan.head().map(|head| graph(head, Part::Head, Mode::Few, 0)));
        if settings.max_rows > DRAFT_STEP_ROWS {
            // A prefix's values must outlive each pass of the suffix over some of its rows.
            let suffix = graph(plan, Part::Suffix, Mode::Few, 0);
            let has_library = traits.has_library && !settings.exact;
            let modes = [Mode::Many].into_iter().chain(has_library.then_some(Mode::Library));
            graphs.extend(modes.map(|mode| graph(plan, Part::Prefix, mode, suffix.1.end)));
            graphs.push(suffix);
        }
        Self { layout, traits, constants, graphs }
    }

    pub fn graphs(&self) -> impl Iterator<Item = (Part, &Graph)> {
        self.graphs.iter().map(|(part, graph)| (*part, graph))
    }

    pub fn graph(&self, part: Part, mode: Mode) -> Option<&Graph> {
        self.graphs()
            .find(|(own, graph)| (*own, graph.mode) == (part, mode))
            .map(|(_, graph)| graph)
    }

    pub fn setting<'a>(&'a self, graph: &'a Graph) -> Setting<'a> {
        Setting { graph, layout: &self.layout, constants: &self.constants, traits: self.traits }
    }

    /// The sizes of the buffers that it decides.
    pub fn buffers(&self) -> impl Iterator<Item = (Buffer, usize)> {
        let work = self.graphs().map(|(_, graph)| graph.end).max().unwrap_or(0);
        [(Buffer::Work, 4 * work), (Buffer::Constants, 4 * self.constants.words.len())].into_iter()
    }
}
