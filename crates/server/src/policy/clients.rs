//! Matches a host against the clients of a rule.
//!
//! The owner of an address controls its reverse DNS record. So a host name counts only if a forward
//! lookup of it gives the address back.

use std::collections::HashMap;
use std::net::IpAddr;

use ipnet::IpNet;

use super::resolver::{LookupFailed, Resolver};
use super::{Exclusion, Rule, wildcard};

/// The hosts that an [`Export`](crate::Export) is for. An [`IpAddr`] or an [`IpNet`] converts into
/// this type.
///
/// AUTH_SYS believes whatever a caller claims, so any user of these hosts can claim any user ID.
/// Only [`Self::OwnUsers`] tells a host's users apart.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Clients {
    /// One host, by its addresses.
    Host(Vec<IpAddr>),
    /// The hosts of a network.
    Network(IpNet),
    /// The hosts whose name matches a pattern, such as `node[0-3].*.example`. The name must also
    /// resolve to the host's address.
    Wildcard(String),
    /// The hosts of a netgroup, which is named without `@`.
    Netgroup(String),
    /// Every host that can connect.
    Anyone,
    /// Root and the serving user, on this machine.
    OwnUsers,
}

impl From<IpAddr> for Clients {
    fn from(address: IpAddr) -> Self {
        Self::Host(vec![address.to_canonical()])
    }
}

impl From<IpNet> for Clients {
    fn from(network: IpNet) -> Self {
        Self::Network(network)
    }
}

impl Clients {
    /// The name that `showmount -e` shows for these clients.
    pub(crate) fn name(&self) -> String {
        match self {
            Self::Host(addresses) => {
                Vec::from_iter(addresses.iter().map(IpAddr::to_string)).join(",")
            }
            Self::Network(network) => network.to_string(),
            Self::Wildcard(pattern) => pattern.clone(),
            Self::Netgroup(group) => format!("@{group}"),
            Self::Anyone => "*".to_owned(),
            Self::OwnUsers => "localhost".to_owned(),
        }
    }

    /// The position of this kind of client in the order of matching that exports(5) defines.
    pub(crate) fn rank(&self) -> u8 {
        match self {
            Self::Host(_) => 0,
            Self::Network(_) => 1,
            Self::Wildcard(_) => 2,
            Self::Netgroup(_) => 3,
            Self::Anyone | Self::OwnUsers => 4,
        }
    }

    /// Whether these clients include all of `other`, as far as can be told without a lookup.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Anyone, _) => true,
            (Self::Network(own), Self::Network(other)) => own.contains(other),
            (Self::Network(own), Self::Host(addresses)) => {
                addresses.iter().all(|address| own.contains(address))
            }
            _ => self == other,
        }
    }
}

/// Matches one peer against rules. Its methods may block on a name service. Each lookup is made
/// only when a rule needs it, and at most once.
pub(crate) struct HostMatcher<'a> {
    address: IpAddr,
    resolver: &'a dyn Resolver,
    is_own_user: &'a dyn Fn() -> bool,
    /// The result of the reverse lookup, once it has been made.
    names: Option<Result<Vec<String>, LookupFailed>>,
    /// For each name that was tried, whether it resolves to the host's address.
    confirmed: HashMap<String, MatchResult>,
    /// For each netgroup that was tried, whether the host is in it.
    memberships: HashMap<String, MatchResult>,
    has_failed_lookup: bool,
}

type MatchResult = Result<bool, LookupFailed>;

/// The position of the rule that matches a host, if any. `Err` means that failed lookups leave the
/// host without a rule, and holds the positions of the rules that could not be decided.
pub(crate) type RuleMatch = Result<Option<usize>, Vec<usize>>;

impl<'a> HostMatcher<'a> {
    pub(crate) fn new(
        address: IpAddr,
        resolver: &'a dyn Resolver,
        is_own_user: &'a dyn Fn() -> bool,
    ) -> Self {
        Self {
            address,
            resolver,
            is_own_user,
            names: None,
            confirmed: HashMap::new(),
            memberships: HashMap::new(),
            has_failed_lookup: false,
        }
    }

    /// Finds the first of `rules` that matches this host.
    ///
    /// A failed lookup must not give a host more access than it would have had. So a rule that
    /// follows an undecided one counts only if it allows no more than that one.
    pub(crate) fn match_rules(&mut self, rules: &[Rule]) -> RuleMatch {
        let mut undecided: Vec<usize> = Vec::new();
        for (position, rule) in rules.iter().enumerate() {
            let is_safe =
                |&earlier: &usize| rule.options.allows_no_more_than(&rules[earlier].options);
            match self.matches(&rule.clients) {
                Ok(false) => {}
                Ok(true) if undecided.iter().all(is_safe) => return Ok(Some(position)),
                Ok(true) => break,
                Err(LookupFailed) => {
                    self.has_failed_lookup = true;
                    undecided.push(position);
                }
            }
        }
        if undecided.is_empty() {
            Ok(None)
        } else {
            Err(undecided)
        }
    }

    /// Whether `exclusion` applies to this host: the first of its clients that matches is left out,
    /// or a failed lookup means that it could be.
    pub(crate) fn is_excluded(&mut self, exclusion: &Exclusion) -> bool {
        for (clients, is_served) in &exclusion.clients {
            match self.matches(clients) {
                Ok(false) => {}
                Ok(true) => return !is_served,
                Err(LookupFailed) => {
                    self.has_failed_lookup = true;
                    if !is_served {
                        return true;
                    }
                }
            }
        }
        false
    }

    /// Whether any match so far depends on a name service, whose answers may change.
    pub(crate) fn was_looked_up(&self) -> bool {
        self.names.is_some() || !self.memberships.is_empty()
    }

    /// Whether a lookup has failed.
    pub(crate) fn has_failed_lookup(&self) -> bool {
        self.has_failed_lookup
    }

    fn matches(&mut self, clients: &Clients) -> MatchResult {
        match clients {
            Clients::Host(addresses) => Ok(addresses.contains(&self.address)),
            Clients::Network(network) => Ok(network.contains(&self.address)),
            Clients::Wildcard(pattern) => {
                let names = self.names()?.into_iter();
                self.confirms_any(names.filter(|name| wildcard::matches(pattern, name)))
            }
            Clients::Netgroup(group) => {
                if !self.memberships.contains_key(group) {
                    let result = self.is_member(group);
                    self.memberships.insert(group.clone(), result);
                }
                self.memberships[group]
            }
            Clients::Anyone => Ok(true),
            Clients::OwnUsers => Ok((self.is_own_user)()),
        }
    }

    /// Whether this host is in the netgroup, by its address, its name, or its name without the
    /// domain.
    fn is_member(&mut self, group: &str) -> MatchResult {
        let members = self.resolver.netgroup(group)?;
        if members
            .iter()
            .any(|member| member.parse() == Ok(self.address))
        {
            return Ok(true);
        }
        let names = self.names()?;
        let short = names.iter().filter_map(|name| name.split('.').next());
        let spellings: Vec<&str> = names.iter().map(String::as_str).chain(short).collect();
        let is_ours = |member: &String| {
            spellings
                .iter()
                .any(|name| name.eq_ignore_ascii_case(member))
        };
        self.confirms_any(members.into_iter().filter(is_ours))
    }

    fn names(&mut self) -> Result<Vec<String>, LookupFailed> {
        let look_up = || self.resolver.names(self.address);
        self.names.get_or_insert_with(look_up).clone()
    }

    /// Whether any of `names` resolves to this host's address.
    fn confirms_any(&mut self, names: impl Iterator<Item = String>) -> MatchResult {
        let mut result = Ok(false);
        for name in names {
            let confirm =
                |name: &String| Ok(self.resolver.addresses(name)?.contains(&self.address));
            match *self.confirmed.entry(name).or_insert_with_key(confirm) {
                Ok(true) => return Ok(true),
                Ok(false) => {}
                Err(LookupFailed) => result = Err(LookupFailed),
            }
        }
        result
    }
}
