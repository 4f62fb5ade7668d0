use std::cell::Cell;
use std::net::IpAddr;
use std::sync::Arc;

use super::resolver::LookupFailed;
use super::*;

/// A name service in which 192.0.2.N is `nodeN.resolver.example`, with some exceptions.
#[derive(Default)]
pub(crate) struct FakeResolver {
    lookups: Cell<usize>,
}

/// This host's reverse record claims that it is `node1.lab.example`.
const FORGES_NAME: u8 = 66;
/// This host's reverse lookup fails.
pub(crate) const TIMES_OUT: u8 = 77;
const NAMELESS: u8 = 88;

fn node(number: u8) -> IpAddr {
    [192, 0, 2, number].into()
}

impl Resolver for FakeResolver {
    fn addresses(&self, name: &str) -> Result<Vec<IpAddr>, LookupFailed> {
        self.lookups.set(self.lookups.get() + 1);
        let number = name.trim_end_matches(".lab.example").strip_prefix("node");
        let number = number.and_then(|digits| digits.parse().ok());
        Ok(vec![node(number.ok_or(LookupFailed)?)])
    }

    fn names(&self, address: IpAddr) -> Result<Vec<String>, LookupFailed> {
        self.lookups.set(self.lookups.get() + 1);
        match (1..=99).find(|&number| node(number) == address) {
            Some(FORGES_NAME) => Ok(vec!["node1.lab.example".into()]),
            Some(TIMES_OUT) => Err(LookupFailed),
            Some(NAMELESS) | None => Ok(Vec::new()),
            Some(number) => Ok(vec![format!("node{number}.lab.example")]),
        }
    }

    fn netgroup(&self, name: &str) -> Result<Vec<String>, LookupFailed> {
        let members = ["node1", "node2.lab.example", "192.0.2.88", "-"];
        (name == "team")
            .then(|| members.map(String::from).into())
            .ok_or(LookupFailed)
    }
}

/// A name service that is down.
pub(crate) struct OfflineResolver;

impl Resolver for OfflineResolver {
    fn addresses(&self, _: &str) -> Result<Vec<IpAddr>, LookupFailed> {
        Err(LookupFailed)
    }

    fn names(&self, _: IpAddr) -> Result<Vec<String>, LookupFailed> {
        Err(LookupFailed)
    }

    fn netgroup(&self, _: &str) -> Result<Vec<String>, LookupFailed> {
        Err(LookupFailed)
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

pub(crate) fn wildcard_rule(writable: bool) -> Rule {
    rule(Clients::Wildcard("*.lab.example".into()), writable)
}

fn match_rules(number: u8, rules: &[Rule]) -> Option<usize> {
    HostMatcher::new(node(number), &FakeResolver::default(), &|| false)
        .match_rules(rules)
        .ok()?
}

#[test]
fn a_name_counts_only_if_it_leads_back_to_the_address() {
    let chosen = [1, FORGES_NAME, NAMELESS].map(|host| match_rules(host, &[wildcard_rule(true)]));
    assert_eq!(chosen, [Some(0), None, None]);
}

#[test]
fn a_netgroup_matches_names_short_names_and_addresses() {
    let rules = [rule(Clients::Netgroup("team".into()), true)];
    let is_member =
        [1, 2, NAMELESS, 3, FORGES_NAME].map(|host| match_rules(host, &rules).is_some());
    assert_eq!(is_member, [true, true, true, false, false]);
}

#[test]
fn a_failed_lookup_never_gives_a_host_more_access() {
    let anyone = |writable| rule(Clients::Anyone, writable);
    assert_eq!(
        match_rules(TIMES_OUT, &[wildcard_rule(true), anyone(false)]),
        Some(1)
    );
    assert_eq!(
        match_rules(TIMES_OUT, &[wildcard_rule(false), anyone(true)]),
        None
    );
    assert_eq!(
        match_rules(NAMELESS, &[wildcard_rule(false), anyone(true)]),
        Some(1)
    );
    let lost = rule(Clients::Netgroup("lost".into()), false);
    assert_eq!(match_rules(1, &[lost, anyone(true)]), None);
}

#[test]
fn a_failed_lookup_never_gives_a_host_another_identity() {
    let root = User { uid: 0, gid: 0 };
    let plain = rule(Clients::Anyone, true);
    let plain_options = || plain.options.clone();
    for (options, expected) in [
        (plain_options(), Some(1)),
        (plain_options().squash_to(root), None),
        (plain_options().squash_groups([0]), None),
        (plain_options().anonymous(root), None),
    ] {
        let mut anyone = plain.clone();
        anyone.options = options;
        assert_eq!(
            match_rules(TIMES_OUT, &[wildcard_rule(true), anyone]),
            expected
        );
    }
}

#[test]
fn names_are_looked_up_once_and_only_for_a_rule_that_needs_them() {
    let resolver = FakeResolver::default();
    let mut host = HostMatcher::new(node(1), &resolver, &|| false);
    _ = host.match_rules(&[
        rule(Clients::Host(vec![node(1)]), true),
        wildcard_rule(true),
    ]);
    assert_eq!((resolver.lookups.get(), host.was_looked_up()), (0, false));
    (0..3).for_each(|_| _ = host.match_rules(&[wildcard_rule(true)]));
    assert_eq!((resolver.lookups.get(), host.was_looked_up()), (2, true));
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
