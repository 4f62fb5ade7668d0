//! TLS with certificates.

use std::fs;

use flitfs_test_support::Checked;
use rcgen::{BasicConstraints, CertificateParams, IsCa, Issuer, KeyPair};
use rustix::process::Signal;

use super::{assert_contains, home};
use crate::home::Home;

const SERVER: &str = "--rw --all-squash --tls-cert server.pem --tls-key server.key";
const CLIENT: &str = "--tls-ca ca.pem --tls-cert client.pem --tls-key client.key";

/// Writes `NAME.pem`, which is marked as an authority as by `openssl req -x509`, and `NAME.key`.
fn authority(home: &Home, name: &str) -> Issuer<'static, KeyPair> {
    let mut params = CertificateParams::new(["localhost".into()]).unwrap();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params
        .distinguished_name
        .push(rcgen::DnType::CommonName, name);
    let key = KeyPair::generate().unwrap();
    write(home, name, &params.self_signed(&key).unwrap().pem(), &key);
    Issuer::new(params, key)
}

fn issue(home: &Home, issuer: &Issuer<KeyPair>, name: &str, host: &str, last_year: i32) {
    let mut params = CertificateParams::new([host.into()]).unwrap();
    params.not_after = rcgen::date_time_ymd(last_year, 1, 1);
    let key = KeyPair::generate().unwrap();
    write(
        home,
        name,
        &params.signed_by(&key, issuer).unwrap().pem(),
        &key,
    );
}

/// The files have CRLF line ends and a comment, as they may when they come from elsewhere.
fn write(home: &Home, name: &str, certificate: &str, key: &KeyPair) {
    for (suffix, pem) in [("pem", certificate), ("key", &key.serialize_pem())] {
        let text = format!("# {name}\n{pem}").replace('\n', "\r\n");
        fs::write(home.path(&format!("{name}.{suffix}")), text).unwrap();
    }
}

fn certified_home() -> (Home, Issuer<'static, KeyPair>) {
    let home = home();
    let issuer = authority(&home, "ca");
    issue(&home, &issuer, "server", "localhost", 4000);
    issue(&home, &issuer, "client", "client.example", 4000);
    (home, issuer)
}

fn serve(home: &Home, options: &str) -> crate::home::Server {
    let squash_to = crate::home::own_user();
    home.serve_as("me", &format!("{SERVER} --squash-to {squash_to} {options}"))
        .unwrap()
}

#[test]
fn a_directory_with_a_certificate_is_served_over_tls_alone() {
    let (home, _) = certified_home();
    let _server = serve(&home, "--tls-ca ca.pem --xprtsec tls:mtls");
    assert_eq!(home.ports()[1], None);
    assert_contains(&home.read("log"), &["xprtsec=tls", "--tls-ca FILE"]);
    for options in ["--tls-ca ca.pem --nfs-version 3", "--tls-ca ca.pem", CLIENT] {
        home.copies_both_ways(|line| home.client("me", line), options);
    }
    assert_contains(
        &home.client("me", "cat @/data").fails(),
        &["such as TLS", "--tls-ca"],
    );
    home.client("me", "cat @/data --nfs-version 3").fails();
    home.await_log("mount with xprtsec=tls or mtls");
    let rdma = home
        .client("me", "ls @/ --tls-ca ca.pem --transport iwarp")
        .fails();
    assert_contains(&rdma, &["TLS does not run on RDMA"]);
}

#[test]
fn mtls_takes_only_a_certificate_from_the_servers_authority() {
    let (home, _) = certified_home();
    issue(
        &home,
        &authority(&home, "other"),
        "forged",
        "client.example",
        4000,
    );
    let _server = serve(&home, "--tls-ca ca.pem");
    home.client("me", &format!("ls @/ {CLIENT}")).succeeds();
    assert_contains(
        &home.client("me", "ls @/ --tls-ca ca.pem").fails(),
        &["--tls-cert"],
    );
    let forged = format!("ls @/ {}", CLIENT.replace("client.", "forged."));
    assert_contains(
        &home.client("me", &forged).fails(),
        &["rejects our key or certificate"],
    );
    home.await_log("no authority that is trusted");
}

#[test]
fn each_fault_of_the_servers_certificate_is_named_and_sighup_mends_it() {
    let (home, issuer) = certified_home();
    let server = serve(&home, "");
    let list = || home.client("me", "ls @/ --tls-ca ca.pem");
    let reload = || {
        let lines = || home.read("log").matches(" certificates").count();
        let before = lines();
        server.signal(Signal::HUP);
        flitfs_test_support::wait_until(|| lines() > before);
    };
    issue(&home, &issuer, "server", "elsewhere.example", 4000);
    reload();
    assert_contains(
        &list().fails(),
        &["not for localhost", "are elsewhere.example;", "in the URL"],
    );
    issue(&home, &issuer, "server", "localhost", 2001);
    reload();
    assert_contains(&list().fails(), &["has expired", "clock"]);
    authority(&home, "server");
    reload();
    assert_contains(&list().fails(), &["not trusted itself", "--tls-ca"]);
    home.client("me", "ls @/ --tls-ca server.pem").succeeds();

    issue(&home, &issuer, "server", "localhost", 4000);
    reload();
    list().succeeds();
    fs::copy(home.path("client.key"), home.path("server.key")).unwrap();
    reload();
    assert_contains(&home.read("log"), &["keeping the old", "not the key of"]);
    list().succeeds();
}

#[test]
fn a_client_that_was_told_to_use_tls_uses_nothing_else() {
    let (home, _) = certified_home();
    let list = || home.client("me", "ls @/ --tls-ca ca.pem").fails();
    let server = home.serve_as("me", "").unwrap();
    assert_contains(&list(), &["declines TLS"]);
    home.await_log("add --tls-cert");
    drop(server);

    let server = home
        .serve_as("me", &format!("--allow-key {}", home.key_of("me")))
        .unwrap();
    assert_contains(&list(), &["it may use keys"]);
    drop(server);

    let _server = serve(&home, "");
    let with_key = format!("ls @/ --server-key {}", home.key_of("me"));
    assert_contains(
        &home.client("new", &with_key).fails(),
        &["the other certificates"],
    );
}

#[test]
fn a_demand_that_nobody_could_meet_is_reported() {
    let (home, _) = certified_home();
    for (options, cure) in [("--xprtsec tls", "--tls-cert"), ("--sec krb5p", "--keytab")] {
        assert_contains(&home.serve_as("me", options).unwrap_err(), &[cure]);
    }
    fs::write(
        home.path("exports"),
        format!("{:?} *(xprtsec=mtls)", home.path("me")),
    )
    .unwrap();
    fs::create_dir(home.path("me")).unwrap();
    let options = "--exports exports --tls-cert server.pem --tls-key server.key";
    let _server = home.serve_as("other", options).unwrap();
    assert_contains(&home.read("log"), &["cannot be used", "add --tls-ca"]);
}

#[test]
fn certificates_may_be_meant_for_rpc_alone_and_prove_only_their_own_host() {
    let (home, issuer) = certified_home();
    for (name, purpose) in [("client", 33), ("server", 34)] {
        let mut params = CertificateParams::new(["localhost".into()]).unwrap();
        let purpose = rcgen::ExtendedKeyUsagePurpose::Other(vec![1, 3, 6, 1, 5, 5, 7, 3, purpose]);
        params.extended_key_usages = vec![purpose];
        let key = KeyPair::generate().unwrap();
        write(
            &home,
            name,
            &params.signed_by(&key, &issuer).unwrap().pem(),
            &key,
        );
    }
    let _server = serve(&home, "--tls-ca ca.pem --listen 127.0.0.1");
    assert_contains(&home.read("log"), &["flitfs ls nfs://localhost:"]);
    home.client("me", &format!("cp @/data @/copy {CLIENT}"))
        .succeeds();
    let alias = format!("nfs://127.0.0.1:{}", home.port("tcp_port"));
    let said = home
        .client("me", &format!("cp @/data {alias}/other {CLIENT}"))
        .fails();
    assert_contains(&said, &["not for 127.0.0.1"]);
}

#[test]
fn a_directory_that_holds_the_servers_private_key_is_not_served() {
    let (home, _) = certified_home();
    let key = format!("{}/server.key", crate::home::EXPORT);
    fs::rename(home.path("server.key"), home.path(&key)).unwrap();
    let said = home.serve_as("me", &format!("--tls-cert server.pem --tls-key {key}"));
    assert_contains(&said.unwrap_err(), &["clients could read it"]);
}
