//! What nodes are called wherever a person reads about them.

use std::collections::BTreeMap;

use crate::{NodeId, NodeIdentity, State};

/// Of the name that a node gives itself.
pub const MAX_NODE_NAME_CHARS: usize = 64;
/// Of a name with a whole id after it, which is as long as a shown name gets.
const MAX_SHOWN_CHARS: usize = 2 * MAX_NODE_NAME_CHARS;
const SHORT_ID_CHARS: usize = 8;

/// For each node, a name that no other shows.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeNames(BTreeMap<NodeId, String>);

/// How much of its id a node shows beside its name.
#[derive(Clone, Copy, PartialEq, Eq)]
enum IdShown {
    None,
    Start,
    Whole,
}

impl NodeNames {
    /// From the names that the nodes give themselves. Those that share one, as the nodes of one
    /// host do, show the start of their ids too. Of two names for one node, the later counts.
    pub fn new<'a>(given: impl IntoIterator<Item = (&'a NodeId, &'a str)>) -> Self {
        let given = given.into_iter().filter_map(|(node, name)| Some((node, legible(name)?)));
        let mut nodes: BTreeMap<_, _> =
            given.map(|(node, name)| (node, (name, IdShown::None))).collect();
        loop {
            let mut alike: BTreeMap<String, Vec<&mut IdShown>> = BTreeMap::new();
            for (node, (name, id)) in &mut nodes {
                alike.entry(as_typed(&shown(node, name, *id))).or_default().push(id);
            }
            let mut is_settled = true;
            for id in alike.into_values().filter(|group| group.len() > 1).flatten() {
                is_settled &= *id == IdShown::Whole;
                *id = if *id == IdShown::None { IdShown::Start } else { IdShown::Whole };
            }
            if is_settled {
                let all = nodes.into_iter();
                return Self(
                    all.map(|(it, (name, id))| (it.clone(), shown(it, &name, id))).collect(),
                );
            }
        }
    }

    /// A state knows only the workers that are present.
    pub fn in_state(state: &State) -> Self {
        Self::new(state.given_names())
    }

    /// A node that has given no name goes by its id.
    pub fn of(&self, node: &NodeId) -> String {
        self.get(node).unwrap_or_else(|| short_id(node)).to_owned()
    }

    pub fn get(&self, node: &NodeId) -> Option<&str> {
        self.0.get(node).map(String::as_str)
    }

    pub fn nodes(&self) -> impl Iterator<Item = &NodeId> {
        self.0.keys()
    }

    /// As in `A, B and C`.
    pub fn list<'a>(&self, nodes: impl IntoIterator<Item = &'a NodeId>) -> String {
        let all: Vec<_> = nodes.into_iter().map(|node| self.of(node)).collect();
        match all.split_last() {
            Some((last, rest)) if !rest.is_empty() => format!("{} and {last}", rest.join(", ")),
            _ => all.concat(),
        }
    }

    /// Makes [`Self::in_state`] give these names, for code that is given only the state.
    pub fn lay_over(&self, state: &mut State) {
        for (node, identity) in &mut state.node_identities {
            if let Some(name) = self.0.get(node) {
                identity.friendly_name.clone_from(name);
            }
        }
    }

    /// Those of `among` that a user may mean by a name or an id, or else by the start of one, or
    /// else by a part of a name: one person's Macs all begin with that person's name.
    pub fn matching<'a>(&self, query: &str, among: &[&'a NodeId]) -> Vec<&'a NodeId> {
        let Some(query) = one_line(query).map(|it| as_typed(&it)) else { return Vec::new() };
        let closeness = |node: &NodeId| {
            let (id, name) = (node.as_str(), as_typed(&self.of(node)));
            let is_start = id.starts_with(&query) || name.starts_with(&query);
            [id == query || name == query, is_start, name.contains(&query)]
                .iter()
                .position(|&matches| matches)
        };
        let Some(best) = among.iter().filter_map(|node| closeness(node)).min() else {
            return Vec::new();
        };
        among.iter().copied().filter(|node| closeness(node) == Some(best)).collect()
    }
}

impl State {
    /// What each worker calls itself.
    pub fn given_names(&self) -> impl Iterator<Item = (&NodeId, &str)> {
        self.node_identities.iter().map(|(node, it)| (node, it.friendly_name.as_str()))
    }
}

fn shown(node: &NodeId, name: &str, id: IdShown) -> String {
    match id {
        IdShown::None => name.to_owned(),
        IdShown::Start => format!("{name} ({})", short_id(node)),
        IdShown::Whole => format!("{name} ({node})"),
    }
}

/// Whatever a peer has sent. Unset if there is no name in it.
fn legible(name: &str) -> Option<String> {
    one_line(name).filter(|name| *name != NodeIdentity::default().friendly_name)
}

/// Of bounded length, and with plain spaces in place of no-break ones. Unset if it is blank.
fn one_line(text: &str) -> Option<String> {
    let kept = text.chars().filter(|it| !it.is_control()).take(MAX_SHOWN_CHARS);
    let line: String = kept.map(|it| if it.is_whitespace() { ' ' } else { it }).collect();
    Some(line.trim().to_owned()).filter(|line| !line.is_empty())
}

/// A Mac's default name has a curly apostrophe, and a keyboard a straight one.
fn as_typed(name: &str) -> String {
    name.to_lowercase().replace('’', "'")
}

/// The ids of a synthetic cluster are words, and stay whole.
fn short_id(node: &NodeId) -> &str {
    let id = node.as_str();
    let is_real = id.bytes().all(|byte| byte.is_ascii_hexdigit());
    id.get(..SHORT_ID_CHARS).filter(|_| is_real).unwrap_or(id)
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDS: [&str; 3] = ["aaaaaaaa1111", "bbbbbbbb2222", "bbbbbbbb3333"];

    fn names(given: &[&str]) -> NodeNames {
        NodeNames::new(IDS.map(NodeId::from).iter().zip(given.iter().copied()))
    }

    fn all_shown(names: &NodeNames) -> [String; 3] {
        IDS.map(|id| names.of(&id.into()))
    }

    #[test]
    fn only_nodes_that_share_a_name_show_their_ids() {
        for (given, expected) in [
            (["Studio", "Mini", "Air"], ["Studio", "Mini", "Air"]),
            (["Mini", "mini", "Air"], ["Mini (aaaaaaaa)", "mini (bbbbbbbb)", "Air"]),
            (["Air", "Mini", "Mini"], ["Air", "Mini (bbbbbbbb2222)", "Mini (bbbbbbbb3333)"]),
            (
                ["Mini", "Mini", "Mini (aaaaaaaa)"],
                ["Mini (aaaaaaaa1111)", "Mini (bbbbbbbb)", "Mini (aaaaaaaa) (bbbbbbbb)"],
            ),
            (["Unknown", " \n", " Air\u{1b}\n"], ["aaaaaaaa", "bbbbbbbb", "Air"]),
        ] {
            assert_eq!(all_shown(&names(&given)), expected);
        }
        assert_eq!(names(&[]).of(&"mac-studio-2".into()), "mac-studio-2");
    }

    #[test]
    fn names_that_are_laid_over_a_state_come_back_unchanged() {
        let long = "x".repeat(MAX_NODE_NAME_CHARS);
        let names = names(&[&long, &long, &long]);
        let mut state = State::default();
        state.node_identities.insert(IDS[1].into(), NodeIdentity::default());
        names.lay_over(&mut state);
        assert_eq!(all_shown(&NodeNames::in_state(&state))[1], format!("{long} (bbbbbbbb2222)"));
    }

    #[test]
    fn a_whole_name_or_id_wins_over_the_start_of_one() {
        let (names, ids) = (names(&["Mini", "Mini 2", "Air"]), IDS.map(NodeId::from));
        for (query, expected) in [
            ("MINI", &[0][..]),
            ("min", &[0, 1]),
            ("bbbb", &[1, 2]),
            ("bbbbbbbb3333", &[2]),
            ("Studio", &[]),
            (" ", &[]),
        ] {
            let expected: Vec<_> = expected.iter().map(|&index| &ids[index]).collect();
            assert_eq!(names.matching(query, &ids.each_ref()), expected, "{query}");
        }
    }

    #[test]
    fn a_macs_default_name_is_found_as_it_is_typed() {
        let names = names(&["Zoë’s Mac\u{a0}Studio", "Zoë’s Mac mini", "Minitel"]);
        let ids = IDS.map(NodeId::from);
        assert_eq!(names.of(&ids[0]), "Zoë’s Mac Studio");
        for (query, expected) in [
            ("zoë's mac studio", &[0][..]),
            ("Zoë’s Mac\u{a0}Studio", &[0]),
            ("studio", &[0]),
            ("mac", &[0, 1]),
            ("mini", &[2]),
            ("1111", &[]),
        ] {
            let expected: Vec<_> = expected.iter().map(|&index| &ids[index]).collect();
            assert_eq!(names.matching(query, &ids.each_ref()), expected, "{query}");
        }
    }
}
