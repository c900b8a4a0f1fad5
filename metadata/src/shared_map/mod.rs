//! An ordered map whose copies share all that neither has changed.
//!
//! It is an AVL tree of reference-counted nodes. A clone copies one pointer, and a change copies the
//! shared nodes on one path from the root. Comparing two copies skips the subtrees that they still
//! share, so it costs about as much as the changes between them.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::ops::Index;
use std::sync::Arc;
use std::{fmt, mem, ptr};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

const LEFT: usize = 0;
const RIGHT: usize = 1;

/// Stored in the same form as a `BTreeMap`.
pub struct SharedMap<K, V> {
    root: Link<K, V>,
    len: usize,
}

/// A key, its old value and its new value. At least one of the values is there.
pub type Difference<'a, K, V> = (&'a K, Option<&'a V>, Option<&'a V>);

type Link<K, V> = Option<Arc<Node<K, V>>>;

#[derive(Clone)]
struct Node<K, V> {
    key: K,
    value: V,
    height: u8,
    children: [Link<K, V>; 2],
}

impl<K, V> SharedMap<K, V> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn get<Q: Ord + ?Sized>(&self, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        let mut node = self.root.as_deref()?;
        while let Some(side) = node.side_of(key) {
            node = node.children[side].as_deref()?;
        }
        Some(&node.value)
    }

    pub fn contains_key<Q: Ord + ?Sized>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
    {
        self.get(key).is_some()
    }

    /// In order of key.
    pub fn iter(&self) -> Iter<'_, K, V> {
        Iter { subtree: self.root.as_deref(), ancestors: Vec::new(), remaining: self.len }
    }

    pub fn keys(&self) -> impl ExactSizeIterator<Item = &K> {
        self.iter().map(|(key, _)| key)
    }

    pub fn values(&self) -> impl ExactSizeIterator<Item = &V> {
        self.iter().map(|(_, value)| value)
    }
}

impl<K: Ord + Clone, V: Clone> SharedMap<K, V> {
    pub fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        let mut node = Arc::make_mut(self.root.as_mut()?);
        while let Some(side) = node.side_of::<K>(key) {
            node = Arc::make_mut(node.children[side].as_mut()?);
        }
        Some(&mut node.value)
    }

    pub fn insert(&mut self, key: K, value: V) -> Option<V> {
        let old = insert(&mut self.root, key, value);
        self.len += usize::from(old.is_none());
        old
    }

    pub fn remove<Q: Ord + ?Sized>(&mut self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        let old = remove(&mut self.root, key);
        self.len -= usize::from(old.is_some());
        old
    }
}

impl<K: Ord, V: PartialEq> SharedMap<K, V> {
    /// The keys whose values differ from those in `old`, in order.
    pub fn changes_since<'a>(&'a self, old: &'a Self) -> Differences<'a, K, V> {
        Differences { old: Cursor::at_start(&old.root), new: Cursor::at_start(&self.root) }
    }
}

impl<K, V> Node<K, V> {
    /// The child under which `key` belongs, or `None` if it is this node's own key.
    fn side_of<Q: Ord + ?Sized>(&self, key: &Q) -> Option<usize>
    where
        K: Borrow<Q>,
    {
        match Ord::cmp(key, <K as Borrow<Q>>::borrow(&self.key)) {
            Ordering::Less => Some(LEFT),
            Ordering::Equal => None,
            Ordering::Greater => Some(RIGHT),
        }
    }

    fn height_of(&self, side: usize) -> u8 {
        self.children[side].as_ref().map_or(0, |child| child.height)
    }

    fn update_height(&mut self) {
        self.height = 1 + self.height_of(LEFT).max(self.height_of(RIGHT));
    }
}

fn insert<K: Ord + Clone, V: Clone>(link: &mut Link<K, V>, key: K, value: V) -> Option<V> {
    let Some(node) = link.as_mut().map(Arc::make_mut) else {
        *link = Some(Arc::new(Node { key, value, height: 1, children: [None, None] }));
        return None;
    };
    let Some(side) = node.side_of::<K>(&key) else {
        return Some(mem::replace(&mut node.value, value));
    };
    let old = insert(&mut node.children[side], key, value);
    rebalance(link);
    old
}

fn remove<K, V, Q>(link: &mut Link<K, V>, key: &Q) -> Option<V>
where
    K: Clone + Borrow<Q>,
    V: Clone,
    Q: Ord + ?Sized,
{
    let node = Arc::make_mut(link.as_mut()?);
    let old = if let Some(side) = node.side_of(key) {
        remove(&mut node.children[side], key)
    } else if let Some((next_key, next_value)) = remove_first(&mut node.children[RIGHT]) {
        node.key = next_key;
        Some(mem::replace(&mut node.value, next_value))
    } else {
        return replace_with_child(link, LEFT).map(|(_, value)| value);
    };
    rebalance(link);
    old
}

fn remove_first<K: Clone, V: Clone>(link: &mut Link<K, V>) -> Option<(K, V)> {
    let node = Arc::make_mut(link.as_mut()?);
    if node.children[LEFT].is_none() {
        return replace_with_child(link, RIGHT);
    }
    let first = remove_first(&mut node.children[LEFT]);
    rebalance(link);
    first
}

/// Removes a node that has no child on the other side, and returns its entry.
fn replace_with_child<K: Clone, V: Clone>(link: &mut Link<K, V>, side: usize) -> Option<(K, V)> {
    let Node { key, value, mut children, .. } = Arc::unwrap_or_clone(link.take()?);
    *link = children[side].take();
    Some((key, value))
}

/// Restores the balance and the height of a node, after one child's height has changed by one.
fn rebalance<K: Clone, V: Clone>(link: &mut Link<K, V>) {
    let Some(node) = link.as_mut().map(Arc::make_mut) else { return };
    let (left, right) = (node.height_of(LEFT), node.height_of(RIGHT));
    if left.abs_diff(right) < 2 {
        node.update_height();
        return;
    }
    let (tall, short) = if left > right { (LEFT, RIGHT) } else { (RIGHT, LEFT) };
    let child = &mut node.children[tall];
    if child.as_ref().is_some_and(|child| child.height_of(short) > child.height_of(tall)) {
        rotate(child, short);
    }
    rotate(link, tall);
}

/// Makes the node's child on `side` its parent.
fn rotate<K: Clone, V: Clone>(link: &mut Link<K, V>, side: usize) {
    let mut old_top = link.take().expect("an unbalanced tree has a root");
    let lowered = Arc::make_mut(&mut old_top);
    let mut new_top = lowered.children[side].take().expect("the taller side has a node");
    let raised = Arc::make_mut(&mut new_top);
    lowered.children[side] = raised.children[1 - side].take();
    lowered.update_height();
    raised.children[1 - side] = Some(old_top);
    raised.update_height();
    *link = Some(new_top);
}

pub struct Iter<'a, K, V> {
    /// Its entries come next, and then the last of `ancestors`.
    subtree: Option<&'a Node<K, V>>,
    ancestors: Vec<&'a Node<K, V>>,
    remaining: usize,
}

impl<'a, K, V> Iterator for Iter<'a, K, V> {
    type Item = (&'a K, &'a V);

    fn next(&mut self) -> Option<Self::Item> {
        while let Some(node) = self.subtree {
            self.ancestors.push(node);
            self.subtree = node.children[LEFT].as_deref();
        }
        let node = self.ancestors.pop()?;
        self.subtree = node.children[RIGHT].as_deref();
        self.remaining -= 1;
        Some((&node.key, &node.value))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.remaining, Some(self.remaining))
    }
}

impl<K, V> ExactSizeIterator for Iter<'_, K, V> {}

#[derive(Clone, Copy)]
enum Part {
    /// A node with everything under it.
    Subtree,
    /// Only the node's own entry.
    Entry,
}

/// The parts of a map that are still to be compared. The last has the lowest keys.
struct Cursor<'a, K, V>(Vec<(Part, &'a Node<K, V>)>);

impl<'a, K, V> Cursor<'a, K, V> {
    fn at_start(root: &'a Link<K, V>) -> Self {
        Cursor(Vec::from_iter(root.as_deref().map(|node| (Part::Subtree, node))))
    }

    fn peek(&self) -> Option<(Part, &'a Node<K, V>)> {
        self.0.last().copied()
    }

    fn advance(&mut self) {
        self.0.pop();
    }

    /// Replaces the next part, which is the subtree of `node`, with its three parts.
    fn split(&mut self, node: &'a Node<K, V>) {
        self.advance();
        self.0.extend(node.children[RIGHT].as_deref().map(|child| (Part::Subtree, child)));
        self.0.push((Part::Entry, node));
        self.0.extend(node.children[LEFT].as_deref().map(|child| (Part::Subtree, child)));
    }
}

pub struct Differences<'a, K, V> {
    old: Cursor<'a, K, V>,
    new: Cursor<'a, K, V>,
}

impl<'a, K: Ord, V: PartialEq> Iterator for Differences<'a, K, V> {
    type Item = Difference<'a, K, V>;

    fn next(&mut self) -> Option<Self::Item> {
        use Part::{Entry, Subtree};
        loop {
            match (self.old.peek(), self.new.peek()) {
                (None, None) => return None,
                (Some((Subtree, old)), Some((Subtree, new))) if ptr::eq(old, new) => {
                    self.old.advance();
                    self.new.advance();
                }
                // The taller one is split, because the shorter one may be a part of it.
                (Some((Subtree, old)), Some((Subtree, new))) if old.height < new.height => {
                    self.new.split(new);
                }
                (Some((Subtree, old)), _) => self.old.split(old),
                (_, Some((Subtree, new))) => self.new.split(new),
                (Some((Entry, old)), Some((Entry, new))) if old.key == new.key => {
                    self.old.advance();
                    self.new.advance();
                    if old.value != new.value {
                        return Some((&new.key, Some(&old.value), Some(&new.value)));
                    }
                }
                (Some((Entry, old)), Some((Entry, new))) if new.key < old.key => {
                    self.new.advance();
                    return Some((&new.key, None, Some(&new.value)));
                }
                (Some((Entry, old)), _) => {
                    self.old.advance();
                    return Some((&old.key, Some(&old.value), None));
                }
                (None, Some((Entry, new))) => {
                    self.new.advance();
                    return Some((&new.key, None, Some(&new.value)));
                }
            }
        }
    }
}

impl<K, V> Default for SharedMap<K, V> {
    fn default() -> Self {
        SharedMap { root: None, len: 0 }
    }
}

impl<K, V> Clone for SharedMap<K, V> {
    fn clone(&self) -> Self {
        SharedMap { root: self.root.clone(), len: self.len }
    }
}

impl<K: Ord, V: PartialEq> PartialEq for SharedMap<K, V> {
    fn eq(&self, other: &Self) -> bool {
        self.changes_since(other).next().is_none()
    }
}

impl<K: Ord, V: Eq> Eq for SharedMap<K, V> {}

impl<K: fmt::Debug, V: fmt::Debug> fmt::Debug for SharedMap<K, V> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_map().entries(self.iter()).finish()
    }
}

impl<K: Ord, V> Index<&K> for SharedMap<K, V> {
    type Output = V;

    fn index(&self, key: &K) -> &V {
        self.get::<K>(key).expect("the key is in the map")
    }
}

impl<K: Serialize, V: Serialize> Serialize for SharedMap<K, V> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

impl<'de, K, V> Deserialize<'de> for SharedMap<K, V>
where
    K: Deserialize<'de> + Ord + Clone,
    V: Deserialize<'de> + Clone,
{
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut map = SharedMap::default();
        for (key, value) in BTreeMap::<K, V>::deserialize(deserializer)? {
            map.insert(key, value);
        }
        Ok(map)
    }
}

#[cfg(test)]
mod tests;
