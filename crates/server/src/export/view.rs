//! Which exports one connection may use, and with which options.

use std::collections::HashSet;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use flitfs_rpc::TransportSecurity;

use super::ExportTable;
use super::handle::ExportTag;
use super::tree::ExportTree;
use crate::policy::{Exclusion, Options, RuleMatch};

/// An [`ExportTable`] with its rules matched against one client, so that a call need not match them
/// again.
pub(crate) struct ExportView {
    pub(crate) table: Arc<ExportTable>,
    pub(super) client: IpAddr,
    pub(super) port: Port,
    pub(super) security: TransportSecurity,
    /// For each export, the position of the rule that names the client.
    rules: Box<[Option<usize>]>,
    /// The positions of the table's exclusions that apply to the client.
    excluded: Vec<usize>,
    /// The positions of the exports that the client must not reach through an outer one. For some,
    /// a failed name lookup left the client's rule undecided. For others, the path from the outer
    /// export is unresolved.
    undecided: Vec<usize>,
    /// The numbers of the tree's nodes that lie above an export that the client may use.
    ancestors: HashSet<u64>,
    /// Whether any export that the client may use takes calls from any source port.
    has_insecure: bool,
}

/// What a connection's source port says about the user behind it.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Port {
    /// The port is privileged, or need not be because the server admits by keys.
    Privileged,
    Unprivileged(u16),
    /// The port says nothing, because any user can make an RDMA connection, in software if need be.
    Rdma,
}

impl ExportView {
    /// `rule_matches` holds, for each export, the outcome of matching its rules against the client.
    /// `excluded` holds the positions of the table's exclusions that apply to the client.
    pub(crate) fn new(
        table: Arc<ExportTable>,
        client: IpAddr,
        port: Port,
        security: TransportSecurity,
        rule_matches: &[RuleMatch],
        excluded: Vec<usize>,
    ) -> Self {
        let mut rules = Box::from_iter(
            rule_matches
                .iter()
                .map(|rule_match| *rule_match.as_ref().ok()?),
        );
        for &position in &excluded {
            let path_node = table.tree.find(&table.exclusions[position].path);
            if let Some(export) = path_node.and_then(|path_node| path_node.export) {
                rules[export] = None;
            }
        }
        let mut ancestors = HashSet::new();
        let mut has_insecure = false;
        for (export, rule) in table.exports.iter().zip(&rules) {
            let Some(rule) = *rule else { continue };
            let above = export
                .paths
                .iter()
                .flat_map(|path| path.ancestors().skip(1));
            ancestors.extend(above.map(ExportTree::number));
            has_insecure |= export.rules[rule].options.is_ever_insecure();
        }
        let undecided = table.unresolved.clone();
        let mut view = Self {
            table,
            client,
            port,
            security,
            rules,
            excluded,
            undecided,
            ancestors,
            has_insecure,
        };
        for (position, rule_match) in rule_matches.iter().enumerate() {
            if let Err(undecided) = rule_match
                && view.outer_allows_more(position, undecided)
            {
                view.undecided.push(position);
            }
        }
        view
    }

    /// Whether an export around the one at `position` allows the client more than one of the inner
    /// export's undecided `rules` would.
    fn outer_allows_more(&self, position: usize, rules: &[usize]) -> bool {
        let export = &self.table.exports[position];
        let above = export.paths[0].ancestors().skip(1);
        let mut outer = above.filter_map(|path| self.options(self.table.tree.find(path)?.export?));
        outer.any(|outer| {
            rules
                .iter()
                .any(|&rule| !outer.allows_no_more_than(&export.rules[rule].options))
        })
    }

    /// Whether the client may use no export at all.
    pub(crate) fn is_empty(&self) -> bool {
        self.rules.iter().all(Option::is_none)
    }

    /// Whether any directory is excluded for the client.
    pub(crate) fn has_exclusions(&self) -> bool {
        !self.excluded.is_empty() || !self.undecided.is_empty()
    }

    /// Whether an excluded directory will be served once its file system answers.
    pub(crate) fn awaits_export(&self) -> bool {
        self.exclusions().any(|exclusion| exclusion.is_awaited)
    }

    /// Whether a handle with `tag` could have been issued, before the server started, for an
    /// [awaited export](Self::awaits_export).
    pub(super) fn may_be_awaited(&self, tag: ExportTag) -> bool {
        self.awaits_export() && !self.table.known_tags.contains(&tag)
    }

    pub(super) fn exclusions(&self) -> impl Iterator<Item = &Exclusion> {
        self.excluded
            .iter()
            .map(|&position| &self.table.exclusions[position])
    }

    /// Whether the path from an outer export to the one at `path` is unresolved.
    pub(super) fn is_unresolved(&self, path: &Path) -> bool {
        let export = self
            .table
            .tree
            .find(path)
            .and_then(|path_node| path_node.export);
        export.is_some_and(|position| self.table.unresolved.contains(&position))
    }

    pub(super) fn undecided_paths(&self) -> impl Iterator<Item = &Path> {
        let exports = self
            .undecided
            .iter()
            .map(|&position| &self.table.exports[position]);
        exports.map(|export| &*export.paths[0])
    }

    /// Whether `secure` keeps this connection out of every export.
    pub(crate) fn lacks_privilege(&self) -> bool {
        self.port != Port::Privileged && !self.has_insecure
    }

    /// Whether `secure` leaves the connection some flavor with which to use an export.
    pub(super) fn satisfies_secure(&self, options: &Options) -> bool {
        self.port == Port::Privileged || options.is_ever_insecure()
    }

    /// The client's options for the export at `position`, or `None` if it may not use that export.
    pub(super) fn options(&self, position: usize) -> Option<&Options> {
        Some(&self.table.exports[position].rules[self.rules[position]?].options)
    }

    /// Whether the tree's node with this number lies above an export that the client may use.
    pub(super) fn leads_to_export(&self, path_node: u64) -> bool {
        self.ancestors.contains(&path_node)
    }
}
