//! What one connection has of the exports.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::Arc;

use super::Table;
use super::tree::Tree;
use crate::policy::{Exclusion, Options};

pub(crate) struct View<F> {
    pub(crate) table: Arc<Table<F>>,
    pub(super) client: IpAddr,
    pub(super) port: Port,
    /// For each export, the position of the rule that names the client.
    rules: Box<[Option<usize>]>,
    /// The positions of the table's exclusions that apply to the client.
    excluded: Vec<usize>,
    /// The branches of the tree that lie above those exports.
    ways: HashSet<u64>,
    /// Whether any of them is without `secure`.
    has_insecure: bool,
}

/// What a connection's source port says about the user behind it.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Port {
    Privileged,
    Unprivileged(u16),
    /// Nothing: any user can make an RDMA connection, in software if need be.
    Rdma,
}

impl<F> View<F> {
    pub(crate) fn new(
        table: Arc<Table<F>>,
        client: IpAddr,
        port: Port,
        mut rules: Box<[Option<usize>]>,
        excluded: Vec<usize>,
    ) -> Self {
        for &position in &excluded {
            let branch = table.tree.at(&table.exclusions[position].path);
            if let Some(export) = branch.and_then(|branch| branch.export) {
                rules[export] = None;
            }
        }
        let (mut ways, mut has_insecure) = (HashSet::new(), false);
        for (export, rule) in table.exports.iter().zip(&rules) {
            let Some(rule) = *rule else { continue };
            let above = export.paths.iter().flat_map(|it| it.ancestors().skip(1));
            ways.extend(above.map(Tree::number));
            has_insecure |= !export.rules[rule].options.secure;
        }
        Self {
            table,
            client,
            port,
            rules,
            excluded,
            ways,
            has_insecure,
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.rules.iter().all(Option::is_none)
    }

    /// Whether any directory is left out for the client.
    pub(crate) fn has_exclusions(&self) -> bool {
        !self.excluded.is_empty()
    }

    pub(super) fn exclusions(&self) -> impl Iterator<Item = &Exclusion> {
        self.excluded.iter().map(|&it| &self.table.exclusions[it])
    }

    /// Whether `secure` keeps this connection out of every export.
    pub(crate) fn lacks_privilege(&self) -> bool {
        self.port != Port::Privileged && !self.has_insecure
    }

    /// Whether the connection is as secure as `options` demand.
    pub(super) fn meets(&self, options: &Options) -> bool {
        self.port == Port::Privileged || !options.secure
    }

    /// The client's terms for the export at `position`, if it has any.
    pub(super) fn options(&self, position: usize) -> Option<&Options> {
        Some(&self.table.exports[position].rules[self.rules[position]?].options)
    }

    pub(super) fn leads_anywhere(&self, branch: u64) -> bool {
        self.ways.contains(&branch)
    }
}
