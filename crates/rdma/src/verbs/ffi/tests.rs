//! Has a C compiler compare all that `abi` declares with rdma-core's headers.

use std::io::Write;
use std::process::{Command, Stdio};

use super::abi::{CONSTANTS, STRUCTURES};

pub(super) struct Structure {
    pub(super) name: &'static str,
    pub(super) size: usize,
    pub(super) fields: &'static [Field],
}

pub(super) struct Field {
    /// Ours, and then C's if that differs.
    pub(super) names: &'static [&'static str],
    pub(super) offset: usize,
    pub(super) size: usize,
}

#[test]
#[ignore = "needs cc, libibverbs-dev and librdmacm-dev; run .ci/run"]
fn sizes_offsets_and_constants_are_those_of_the_headers() {
    let mut claims: Vec<_> = CONSTANTS
        .iter()
        .map(|(name, value)| format!("{name} == {value}"))
        .collect();
    for Structure { name, size, fields } in STRUCTURES {
        claims.push(format!("sizeof(struct {name}) == {size}"));
        for field in *fields {
            let member = field.names.last().unwrap();
            let offset = field.offset;
            let size = field.size;
            claims.push(format!("offsetof(struct {name}, {member}) == {offset}"));
            if !field.names[0].starts_with('_') {
                claims.push(format!("sizeof(((struct {name} *)0)->{member}) == {size}"));
            }
        }
    }
    assert_eq!(compile(&claims), Ok(()));
    assert!(compile(&["sizeof(struct ibv_sge) == 1".to_owned()]).is_err());
}

/// Fails with the compiler's complaints unless every claim is true.
fn compile(claims: &[String]) -> Result<(), String> {
    let mut source = "#include <stddef.h>\n#include <rdma/rdma_cma.h>\n".to_owned();
    for claim in claims {
        source += &format!("_Static_assert({claim}, \"{claim}\");\n");
    }
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-fmax-errors=20", "-x", "c", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let stdin = compiler.stdin.as_mut().unwrap();
    stdin.write_all(source.as_bytes()).unwrap();
    let output = compiler.wait_with_output().unwrap();
    if output.status.success() {
        Ok(())
    } else {
        Err(String::from_utf8_lossy(&output.stderr).into())
    }
}
