//! How stored files depend on each other, and which to give up first.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, SystemTime},
};

use super::{
    folder::Stored,
    name::{Id, Kind, Name},
};

/// Ages well below this count as equal.
const RECENT: Duration = Duration::from_secs(10);

/// The files for one run of tokens. It is a checkpoint if it has registers.
#[derive(Debug)]
pub struct Node {
    pub logs: Stored,
    pub registers: Option<Stored>,
    parent: Option<usize>,
}

/// The nodes whose chain of logs reaches back to the first token, parents first.
#[derive(Debug, Default)]
pub struct Forest {
    pub nodes: Vec<Node>,
    places: HashMap<Id, usize>,
}

impl Forest {
    pub fn new(files: &[Stored]) -> Self {
        let of_kind = |kind| files.iter().filter(move |file| file.name.kind == kind);
        let mut logs: Vec<_> = of_kind(Kind::Logs).collect();
        logs.sort_by_key(|file| (file.name.position, file.name.id, file.name.since));
        let mut forest = Self::default();
        for &logs in logs {
            let parent = forest.places.get(&logs.name.parent).copied();
            let start = parent.map_or(0, |parent| forest.nodes[parent].logs.name.position);
            if start == logs.name.since && !forest.places.contains_key(&logs.name.id) {
                forest.places.insert(logs.name.id, forest.nodes.len());
                forest.nodes.push(Node { logs, registers: None, parent });
            }
        }
        for &registers in of_kind(Kind::Registers) {
            if let Some(&place) = forest.places.get(&registers.name.id) {
                forest.nodes[place].registers = Some(registers);
            }
        }
        forest
    }

    /// The nodes that `tokens` start with, shortest first, and the id of all of `tokens`.
    pub fn prefixes(&self, model: Id, tokens: &[u32]) -> (Vec<&Node>, Id) {
        let mut hasher = blake3::Hasher::new();
        hasher.update(&model.to_le_bytes());
        let mut hashed = 0;
        let mut id_at = |position: usize| {
            hasher.update(bytemuck::cast_slice(&tokens[hashed..position]));
            hashed = position;
            super::name::id_of(hasher.finalize())
        };
        let mut positions: Vec<_> =
            self.nodes.iter().map(|node| node.logs.name.tokens().end).collect();
        positions.dedup();
        let positions = positions.into_iter().take_while(|&position| position <= tokens.len());
        let found = positions.filter_map(|position| self.places.get(&id_at(position)));
        (found.map(|&place| &self.nodes[place]).collect(), id_at(tokens.len()))
    }

    /// A node and its ancestors, from it upward.
    pub fn chain<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = &'a Node> {
        std::iter::successors(Some(node), |node| node.parent.map(|parent| &self.nodes[parent]))
    }

    /// How many children of each node lead to a checkpoint.
    fn heirs(&self) -> Vec<usize> {
        let mut heirs = vec![0; self.nodes.len()];
        for (place, node) in self.nodes.iter().enumerate().rev() {
            if let Some(parent) = node.parent {
                heirs[parent] += usize::from(node.registers.is_some() || heirs[place] > 0);
            }
        }
        heirs
    }

    /// The files of the checkpoints and of their ancestors.
    fn needed(&self) -> impl Iterator<Item = Stored> {
        let nodes = self.nodes.iter().zip(self.heirs());
        let nodes = nodes.filter(|(node, heirs)| node.registers.is_some() || *heirs > 0);
        nodes.flat_map(|(node, _)| node.registers.into_iter().chain([node.logs]))
    }

    /// The checkpoint that saves the least work for the bytes that it alone needs and for its age,
    /// and those bytes.
    fn cheapest(&self, now: SystemTime) -> Option<(usize, u64)> {
        let heirs = self.heirs();
        // Per node: the position of the nearest checkpoint above, and the logs that go with it.
        let mut above: Vec<(u32, u64)> = Vec::with_capacity(self.nodes.len());
        let mut candidates = Vec::new();
        for (place, node) in self.nodes.iter().enumerate() {
            let (fallback, inherited) = match node.parent.map(|at| (at, &self.nodes[at])) {
                None => (0, 0),
                Some((_, Node { registers: Some(parent), .. })) => (parent.name.position, 0),
                Some((at, _)) => (above[at].0, if heirs[at] == 1 { above[at].1 } else { 0 }),
            };
            above.push((fallback, inherited + node.logs.bytes));
            if let Some(registers) = node.registers.filter(|file| !file.name.partial) {
                let freed = registers.bytes + if heirs[place] == 0 { above[place].1 } else { 0 };
                let tokens = node.logs.name.position - fallback;
                let work = f64::from(tokens) * registers.name.work as f64;
                let age = (registers.age(now) + RECENT).as_secs_f64();
                candidates.push((work / freed.max(1) as f64 / age, place, freed));
            }
        }
        let cheapest = candidates.into_iter().min_by(|a, b| a.0.total_cmp(&b.0));
        cheapest.map(|(_, place, freed)| (place, freed))
    }
}

/// The files to remove so that the rest are within the limits and all of use. Partial files stay,
/// with all that they build on; `None` if those alone are too large.
pub fn surplus(
    files: &[Stored],
    max_bytes: u64,
    max_age: Duration,
    now: SystemTime,
) -> Option<Vec<Name>> {
    let is_fresh = |file: &Stored| file.name.partial || file.age(now) <= max_age;
    let mut forest = Forest::new(files);
    for node in &mut forest.nodes {
        node.registers = node.registers.filter(is_fresh);
    }
    let is_note =
        |file: &Stored| matches!(file.name.kind, Kind::Label | Kind::Digest | Kind::Replays);
    let mut notes: Vec<_> =
        files.iter().copied().filter(|file| is_note(file) && is_fresh(file)).collect();
    notes.sort_by_key(|file| (!file.name.partial, file.age(now)));
    let kept = |forest: &Forest, notes: &[Stored]| -> HashSet<Name> {
        let partial = files.iter().copied().filter(|file| file.name.partial);
        forest.needed().chain(partial).chain(notes.iter().copied()).map(|file| file.name).collect()
    };
    let at_first = kept(&forest, &notes);
    let sizes = files.iter().filter(|file| at_first.contains(&file.name)).map(|file| file.bytes);
    let mut total: u64 = sizes.sum();
    while total > max_bytes {
        total -= match forest.cheapest(now) {
            Some((place, freed)) => forest.nodes[place].registers.take().map_or(0, |_| freed),
            None => notes.pop_if(|file| !file.name.partial)?.bytes,
        };
    }
    let kept = kept(&forest, &notes);
    Some(files.iter().map(|file| file.name).filter(|name| !kept.contains(name)).collect())
}
