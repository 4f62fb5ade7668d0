use std::cell::Cell;
use std::net::IpAddr;
use std::sync::Arc;

use super::resolver::Unsure;
use super::*;

/// A name service in which 192.0.2.N is `nodeN.lab.example`, with some exceptions.
#[derive(Default)]
pub(crate) struct Lab {
    lookups: Cell<usize>,
}

/// Claims to be `node1.lab.example`.
const LIAR: u8 = 66;
/// Its name cannot be looked up just now.
pub(crate) const TIMES_OUT: u8 = 77;
const NAMELESS: u8 = 88;

fn node(number: u8) -> IpAddr {
    [192, 0, 2, number].into()
}

impl Resolver for Lab {
    fn addresses(&self, name: &str) -> Result<Vec<IpAddr>, Unsure> {
        self.lookups.set(self.lookups.get() + 1);
        let number = name.trim_end_matches(".lab.example").strip_prefix("node");
        let number = number.and_then(|it| it.parse().ok());
        Ok(vec![node(number.ok_or(Unsure)?)])
    }

    fn names(&self, address: IpAddr) -> Result<Vec<String>, Unsure> {
        self.lookups.set(self.lookups.get() + 1);
        match (1..=99).find(|&number| node(number) == address) {
            Some(LIAR) => Ok(vec!["node1.lab.example".into()]),
            Some(TIMES_OUT) => Err(Unsure),
            Some(NAMELESS) | None => Ok(Vec::new()),
            Some(number) => Ok(vec![format!("node{number}.lab.example")]),
        }
    }

    fn netgroup(&self, name: &str) -> Result<Vec<String>, Unsure> {
        let members = ["node1", "node2.lab.example", "192.0.2.88", "-"];
        (name == "team")
            .then(|| members.map(String::from).into())
            .ok_or(Unsure)
    }
}

/// A name service that is down.
pub(crate) struct Offline;

impl Resolver for Offline {
    fn addresses(&self, _: &str) -> Result<Vec<IpAddr>, Unsure> {
        Err(Unsure)
    }

    fn names(&self, _: IpAddr) -> Result<Vec<String>, Unsure> {
        Err(Unsure)
    }

    fn netgroup(&self, _: &str) -> Result<Vec<String>, Unsure> {
        Err(Unsure)
    }
}

pub(crate) fn rule(clients: Clients, writable: bool) -> Rule {
    let options = Options::new().writable(writable).secure(true);
    let name = String::new();
    Rule {
        name,
        clients,
        options,
    }
}

pub(crate) fn lab_hosts(writable: bool) -> Rule {
    rule(Clients::Wildcard("*.lab.example".into()), writable)
}

fn choose(number: u8, rules: &[Rule]) -> Option<usize> {
    Host::new(node(number), &Lab::default(), &|| false)
        .choose(rules)
        .ok()?
}

#[test]
fn a_name_counts_only_if_it_leads_back_to_the_address() {
    let chosen = [1, LIAR, NAMELESS].map(|host| choose(host, &[lab_hosts(true)]));
    assert_eq!(chosen, [Some(0), None, None]);
}

#[test]
fn a_netgroup_has_names_short_names_and_addresses() {
    let rules = [rule(Clients::Netgroup("team".into()), true)];
    let is_member = [1, 2, NAMELESS, 3, LIAR].map(|host| choose(host, &rules).is_some());
    assert_eq!(is_member, [true, true, true, false, false]);
}

#[test]
fn a_lookup_that_fails_never_wins_more_access() {
    let anyone = |writable| rule(Clients::Anyone, writable);
    assert_eq!(
        choose(TIMES_OUT, &[lab_hosts(true), anyone(false)]),
        Some(1)
    );
    assert_eq!(choose(TIMES_OUT, &[lab_hosts(false), anyone(true)]), None);
    assert_eq!(choose(NAMELESS, &[lab_hosts(false), anyone(true)]), Some(1));
    let lost = rule(Clients::Netgroup("lost".into()), false);
    assert_eq!(choose(1, &[lost, anyone(true)]), None);
}

#[test]
fn a_lookup_that_fails_wins_no_other_identity() {
    let root = User { uid: 0, gid: 0 };
    let plain = rule(Clients::Anyone, true);
    let terms = || plain.options.clone();
    for (options, expected) in [
        (terms(), Some(1)),
        (terms().squash_to(root), None),
        (terms().squash_groups([0]), None),
        (terms().anonymous(root), None),
    ] {
        let mut anyone = plain.clone();
        anyone.options = options;
        assert_eq!(choose(TIMES_OUT, &[lab_hosts(true), anyone]), expected);
    }
}

#[test]
fn names_are_looked_up_once_and_only_for_a_rule_that_needs_them() {
    let lab = Lab::default();
    let mut host = Host::new(node(1), &lab, &|| false);
    _ = host.choose(&[rule(Clients::Host(vec![node(1)]), true), lab_hosts(true)]);
    assert_eq!((lab.lookups.get(), host.was_looked_up()), (0, false));
    (0..3).for_each(|_| _ = host.choose(&[lab_hosts(true)]));
    assert_eq!((lab.lookups.get(), host.was_looked_up()), (2, true));
}

#[tokio::test]
async fn groups_are_looked_up_once_until_they_are_forgotten() {
    let groups = ManagedGroups::default();
    let (first, second) = tokio::join!(groups.of(0), groups.of(0));
    assert!(first.contains(&0) && Arc::ptr_eq(&first, &second));
    assert_eq!(*groups.of(1_234_567_890).await, []);
    groups.forget();
    assert!(!Arc::ptr_eq(&first, &groups.of(0).await));
}

#[tokio::test]
async fn groups_that_are_forgotten_during_their_lookup_are_looked_up_again() {
    let groups = ManagedGroups::default();
    let (first, ()) = tokio::join!(biased; groups.of(0), async { groups.forget() });
    assert!(!Arc::ptr_eq(&first, &groups.of(0).await));
}
