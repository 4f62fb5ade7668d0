//! The `Status` type, of which each version has its own.

/// Defines a version's `Status` from lines of `NAME = code, ErrorKind, "words"`.
macro_rules! statuses {
    (#[$doc:meta] $prefix:literal; $($name:ident = $code:literal, $kind:ident, $words:literal;)*) => {
        use std::fmt;
        use std::io::ErrorKind;
        use std::num::NonZeroU32;

        #[$doc]
        #[derive(Clone, Copy, Eq, Hash, PartialEq)]
        pub struct Status(NonZeroU32);

        impl Status {
            $(
                #[doc = concat!("`", $prefix, stringify!($name), "`: ", $words, ".")]
                pub const $name: Self = Self::new($code).unwrap();
            )*

            /// The failure with this code, or `None` for success.
            pub const fn new(code: u32) -> Option<Self> {
                match NonZeroU32::new(code) {
                    Some(code) => Some(Self(code)),
                    None => None,
                }
            }

            /// The value on the wire.
            pub const fn code(self) -> u32 {
                self.0.get()
            }

            /// The nearest kind of local error.
            pub fn kind(self) -> ErrorKind {
                self.describe().map_or(ErrorKind::Other, |(_, kind, _)| kind)
            }

            fn describe(self) -> Option<(&'static str, ErrorKind, &'static str)> {
                match self {
                    $(Self::$name => Some((stringify!($name), ErrorKind::$kind, $words)),)*
                    _ => None,
                }
            }
        }

        impl fmt::Debug for Status {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self.describe() {
                    Some((name, ..)) => write!(f, "{}{name}", $prefix),
                    None => write!(f, "Status({})", self.0),
                }
            }
        }

        impl fmt::Display for Status {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self.describe() {
                    Some((.., words)) => f.write_str(words),
                    None => write!(f, "unknown NFS error {}", self.0),
                }
            }
        }

        impl std::error::Error for Status {}
    };
}

pub(crate) use statuses;
