//! The transports, MTUs and address families between the host and the guest.

/// How the host and the guest reach each other.
#[derive(Clone, Copy)]
pub(crate) struct Link {
    /// A value of `--transport`.
    pub(crate) transport: &'static str,
    /// The guest's RDMA driver.
    pub(super) driver: &'static str,
    pub(super) mtu: u16,
    ipv6: bool,
}

impl Link {
    pub(crate) const ROCE: Self = Self {
        transport: "roce",
        driver: "rxe",
        mtu: 9000,
        ipv6: false,
    };
    pub(crate) const ROCE_MTU_1500: Self = Self {
        mtu: 1500,
        ..Self::ROCE
    };
    pub(crate) const ROCE_IPV6: Self = Self {
        ipv6: true,
        ..Self::ROCE
    };
    /// At this MTU, messages take many FPDUs.
    pub(crate) const IWARP: Self = Self {
        transport: "iwarp",
        driver: "siw",
        ..Self::ROCE_MTU_1500
    };
    pub(crate) const IWARP_IPV6: Self = Self {
        mtu: 9000,
        ipv6: true,
        ..Self::IWARP
    };
    pub(crate) const TCP: Self = Self {
        transport: "tcp",
        ..Self::ROCE
    };
    pub(crate) const TCP_IPV6: Self = Self {
        ipv6: true,
        ..Self::TCP
    };

    pub(super) fn host(self) -> &'static str {
        if self.ipv6 { "fd77::1" } else { "10.77.0.1" }
    }

    pub(super) fn guest(self) -> &'static str {
        if self.ipv6 { "fd77::2" } else { "10.77.0.2" }
    }

    /// `address` as a URL or a mount source spells it.
    pub(super) fn bracket(self, address: &str) -> String {
        if self.ipv6 {
            format!("[{address}]")
        } else {
            address.to_owned()
        }
    }

    /// The options that make Linux mount over this link.
    pub(super) fn mount_options(self) -> String {
        let (protocol, port) = match self.transport {
            "tcp" => ("tcp", 2049),
            _ => ("rdma", 20049),
        };
        format!("proto={protocol}{},port={port}", self.family())
    }

    /// The further options that NFSv3 needs.
    pub(super) fn v3_options(self) -> String {
        format!("vers=3,nolock,mountproto=tcp{}", self.family())
    }

    fn family(self) -> &'static str {
        if self.ipv6 { "6" } else { "" }
    }
}
