//! A prefix tree over tokens, whose edges are runs of them.

use std::{iter, mem};

use plait_text::shared_prefix;

/// A node's place in its tree. It stays valid for as long as the node has a value.
pub(super) type NodeId = usize;
const ROOT: NodeId = 0;

struct Node<T> {
    parent: NodeId,
    /// The tokens that lead here from the parent.
    edge: Vec<u32>,
    /// The number of tokens that lead here from the root.
    depth: usize,
    children: Vec<NodeId>,
    value: Option<T>,
}

impl<T> Node<T> {
    fn new(parent: NodeId, edge: Vec<u32>, depth: usize) -> Self {
        Self { parent, edge, depth, children: Vec::new(), value: None }
    }
}

/// Apart from the root, each node has a value or several children.
pub(super) struct Tree<T> {
    nodes: Vec<Node<T>>,
    vacant: Vec<NodeId>,
    tokens: usize,
}

/// How far some tokens lead into a tree.
pub(super) struct Place {
    /// The node whose edge holds the last of the matching tokens.
    pub node: NodeId,
    pub matched: usize,
    /// Whether the tree has tokens beyond the matching ones.
    pub goes_on: bool,
}

impl<T> Tree<T> {
    pub fn new() -> Self {
        Self { nodes: vec![Node::new(ROOT, Vec::new(), 0)], vacant: Vec::new(), tokens: 0 }
    }

    /// The number of tokens on all edges.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    pub fn walk(&self, tokens: &[u32]) -> Place {
        let (mut node, mut matched) = (ROOT, 0);
        while matched == self.nodes[node].depth
            && let Some(&child) = (self.nodes[node].children.iter())
                .find(|&&child| self.nodes[child].edge.first() == tokens.get(matched))
        {
            node = child;
            matched += shared_prefix(&self.nodes[child].edge, &tokens[matched..]);
        }
        let Node { depth, children, .. } = &self.nodes[node];
        Place { node, matched, goes_on: matched < *depth || !children.is_empty() }
    }

    /// The values from `node` up to the root.
    pub fn above(&self, node: NodeId) -> impl Iterator<Item = (NodeId, &T)> {
        let parent = |&node: &NodeId| (node != ROOT).then(|| self.nodes[node].parent);
        self.values(iter::successors(Some(node), parent))
    }

    /// The values of `node` and all its descendants.
    pub fn below(&self, node: NodeId) -> impl Iterator<Item = (NodeId, &T)> {
        let mut ahead = vec![node];
        self.values(iter::from_fn(move || {
            ahead.pop().inspect(|&node| ahead.extend(&self.nodes[node].children))
        }))
    }

    pub fn all(&self) -> impl Iterator<Item = (NodeId, &T)> {
        self.values(0..self.nodes.len())
    }

    fn values(&self, nodes: impl Iterator<Item = NodeId>) -> impl Iterator<Item = (NodeId, &T)> {
        nodes.filter_map(|node| Some((node, self.nodes[node].value.as_ref()?)))
    }

    pub fn value(&mut self, node: NodeId) -> &mut Option<T> {
        &mut self.nodes[node].value
    }

    /// The node at the end of `tokens`. If it is new, the caller must give it a value.
    pub fn reach(&mut self, tokens: &[u32]) -> NodeId {
        let Place { mut node, matched, .. } = self.walk(tokens);
        let Node { parent, edge, depth, .. } = &mut self.nodes[node];
        if matched < *depth {
            let lower = edge.split_off(edge.len() - (*depth - matched));
            let mut upper = Node::new(*parent, mem::replace(edge, lower), matched);
            upper.edge.shrink_to_fit();
            upper.children.push(node);
            let upper = self.add(upper);
            self.nodes[node].parent = upper;
            self.detach(node, self.nodes[upper].parent);
            node = upper;
        }
        if matched < tokens.len() {
            self.tokens += tokens.len() - matched;
            node = self.add(Node::new(node, tokens[matched..].to_vec(), tokens.len()));
        }
        node
    }

    /// Takes a node's value, and drops the nodes and tokens that only it needed.
    pub fn remove(&mut self, mut node: NodeId) -> Option<T> {
        let value = self.nodes[node].value.take();
        while node != ROOT
            && self.nodes[node].value.is_none()
            && self.nodes[node].children.len() < 2
        {
            let Node { parent, edge, children, .. } =
                mem::replace(&mut self.nodes[node], Node::new(ROOT, Vec::new(), 0));
            self.vacant.push(node);
            self.detach(node, parent);
            match children[..] {
                [child] => {
                    self.nodes[parent].children.push(child);
                    let child = &mut self.nodes[child];
                    (child.parent, child.edge) = (parent, [&edge[..], &child.edge].concat());
                }
                _ => self.tokens -= edge.len(),
            }
            node = parent;
        }
        value
    }

    fn add(&mut self, node: Node<T>) -> NodeId {
        let id = self.vacant.pop().unwrap_or(self.nodes.len());
        self.nodes[node.parent].children.push(id);
        match self.nodes.get_mut(id) {
            Some(vacant) => *vacant = node,
            None => self.nodes.push(node),
        }
        id
    }

    fn detach(&mut self, node: NodeId, parent: NodeId) {
        self.nodes[parent].children.retain(|&child| child != node);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;

    #[test]
    fn it_agrees_with_a_list_of_its_keys() {
        let mut random = StdRng::seed_from_u64(0);
        let (mut tree, mut keys) = (Tree::new(), BTreeMap::<Vec<u32>, NodeId>::new());
        for _ in 0..3000 {
            let length = random.random_range(1..9);
            let key: Vec<u32> = (0..length).map(|_| random.random_range(0..2)).collect();
            let Place { node, matched, .. } = tree.walk(&key);
            let longest = keys.keys().map(|other| shared_prefix(other, &key)).max();
            assert_eq!(matched, longest.unwrap_or(0));
            let found = tree.above(node).map(|(_, other): (_, &Vec<u32>)| other);
            let listed = keys.keys().rev().filter(|other| key.starts_with(other));
            assert!(found.filter(|other| other.len() <= matched).eq(listed));
            let longer = keys.keys().filter(|other| other.starts_with(&key[..matched]));
            assert_eq!(tree.below(node).count(), longer.count());

            if keys.len() > random.random_range(0..40) {
                let key = keys.keys().nth(random.random_range(0..keys.len())).unwrap().clone();
                assert_eq!(tree.remove(keys.remove(&key).unwrap()), Some(key));
            } else {
                let node = tree.reach(&key);
                *tree.value(node) = Some(key.clone());
                keys.insert(key, node);
            }
            let prefixes = keys.keys().flat_map(|key| (1..=key.len()).map(|end| &key[..end]));
            assert_eq!(tree.tokens(), prefixes.collect::<BTreeSet<_>>().len());
        }
    }
}
