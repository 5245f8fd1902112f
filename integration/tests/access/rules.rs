//! `hba_file` decides as PostgreSQL does with the same file, and grants no right.

use std::collections::BTreeSet;
use std::fs;

use walrelay_integration::*;

use crate::certificates::content;
use crate::pair::{DATABASES, Pair, TRUSTING, system_user};
use crate::upstream::relay_of;
use crate::{Users, as_user, refusal};

const PLAIN: &str = "host=127.0.0.1 sslmode=disable";

/// Rules as people write them. Each file leaves some connections unmatched.
const FILES: [&[u8]; 6] = [
    b"# TYPE  DATABASE  USER  ADDRESS  METHOD\r\n\r\n\
      local   all       ann                 trust   # caf\xe9\r\n\
      host\tall\tbob\t::1/128\ttrust\r\n\
      hostssl all       all   127.0.0.1/32  md5\r\n\
      hostnossl replication all 127.0.0.0  255.0.0.0  reject\r\n\
      local   replication  bob  scram-sha-256",
    b"host sameuser all 127.0.0.1/8 trust
      host \"replication\",\"all\" bob all reject
      host \"my db\", shop  ann,\"all\"  samehost  password
      local replication,shop \"bob\" \"trust\"
      hostgssenc all all all reject
      hostnogssenc replication all samenet trust",
    b"host all ann 10.0.0.0/8 reject
      host all ann ::/0 reject
      host all ann ::ffff:127.0.0.1/128 reject
      host shop ann .example.invalid reject
      host shop all LocalHost trust
      hostnossl all ann 127.1/32 reject
      hostssl \\\n all \\\n bob 0.0.0.0/0 trust# a comment that goes on \\\nlocal all all trust\n",
    b"host /^s.*p$ /^[[:lower:]]{3}$ all trust
      local \"/ d{1,2}b\" /(?i)ANN reject
      hostssl /repl all all scram-sha-256
      local \"m\"y\" db\" b\"o\"b trust",
    b"host @lists/databases @lists/users all trust
      local \"@lists/databases\",all @lists/users,bob reject",
    b"include_if_exists absent.conf
      include_dir rules.d
      include \"lists/last rule\"",
];

#[test]
fn decisions_and_their_words_are_those_of_postgresql() {
    let mut pair = Pair::start(&["ann", "bob"], &content("ca.crt"));
    for database in DATABASES {
        pair.exec(&format!("CREATE DATABASE \"{database}\""));
    }
    for (name, text) in [
        ("lists/databases", "shop, \"my db\" # two\n@more\n"),
        ("lists/more", "replication\n"),
        ("lists/users", "cy\nann\n"),
        ("lists/last rule", "hostssl all @users all trust"),
        ("rules.d/10.conf", "host shop all all reject"),
        ("rules.d/9.conf", "host shop,ann all all scram-sha-256"),
        ("rules.d/.hidden.conf", TRUSTING),
        ("rules.d/0.conf.bak", TRUSTING),
    ] {
        pair.write(name, text);
    }
    let mut targets = DATABASES.map(|name| format!("dbname='{name}'")).to_vec();
    targets.extend(["replication=true", "replication=database dbname=shop"].map(String::from));
    let mut attempts = Vec::new();
    for way in [PLAIN, "host=127.0.0.1 sslmode=require", &pair.local()] {
        for user in ["ann", "bob"] {
            attempts.extend(targets.iter().map(|to| format!("{way} user={user} {to}")));
        }
    }
    for rules in FILES {
        let [theirs, ours] = pair.reload(rules);
        assert!(!theirs.contains("not reloaded"), "{theirs}");
        assert!(ours.contains("reloaded the settings"), "{ours}");
        let different = BTreeSet::from_iter(pair.agree(&attempts));
        assert!(different.contains("in") && different.len() > 3);
    }

    let me = system_user();
    pair.write(
        "ident",
        format!("m {me} ann\nother {me} bob\nm nobody-else all"),
    );
    let local = |user: &str| format!("{} user={user} dbname=shop", pair.local());
    let attempts = [local("ann"), local("bob"), format!("{PLAIN} user=cy")];
    pair.reload("local all all peer map=m\nhost all all all trust");
    let expected = [
        "in",
        "Peer authentication failed for user \"bob\"",
        "role \"cy\" does not exist",
    ];
    assert_eq!(pair.agree(&attempts), expected);
    pair.reload("local all all ident");
    assert!(pair.agree(&attempts)[0].starts_with("Peer authentication failed"));
}

#[test]
fn a_faulty_file_names_its_line_and_the_old_rules_stay() {
    let mut pair = Pair::start(&["ann"], &content("ca.crt"));
    let attempts = ["ann", "postgres"].map(|user| format!("{PLAIN} user={user} dbname=postgres"));
    pair.reload("host all postgres all trust");
    let before = pair.agree(&attempts);
    for (line, expected) in [
        ("HOST all all all trust", "invalid connection type \"HOST\""),
        (
            "host,local all all trust",
            "multiple values specified for connection type",
        ),
        ("host", "end-of-line before database specification"),
        (
            "host \"all all all trust",
            "end-of-line before role specification",
        ),
        (
            "host all all",
            "end-of-line before IP address specification",
        ),
        (
            "host all all trust",
            "end-of-line before authentication method",
        ),
        (
            "host all all ::1/128,all trust",
            "multiple values specified for host address",
        ),
        (
            "host all all 10.0.0.1",
            "end-of-line before netmask specification",
        ),
        ("host all all 10.0.0.1 trust", "invalid IP mask \"trust\""),
        (
            "host all all 10.0.0.1 ffff:: trust",
            "IP address and mask do not match",
        ),
        (
            "host all all 10.0.0.0/33 trust",
            "invalid CIDR mask in address \"10.0.0.0/33\"",
        ),
        (
            "host all all 10.0.0.0/ trust",
            "invalid CIDR mask in address \"10.0.0.0/\"",
        ),
        (
            "host all all 10.0.0.256/8 trust",
            "specifying both host name and CIDR mask is invalid",
        ),
        (
            "host all all all trust,md5",
            "multiple values specified for authentication type",
        ),
        (
            "host all all all Trust",
            "invalid authentication method \"Trust\"",
        ),
        (
            "local all all ::1/128 trust",
            "invalid authentication method \"::1/128\"",
        ),
        (
            "host all all all peer",
            "peer authentication is only supported on local sockets",
        ),
        (
            "host all all all cert",
            "cert authentication is only supported on hostssl connections",
        ),
        (
            "host all all all md5 x",
            "authentication option not in name=value format: x",
        ),
        (
            "host all all all md5 x=1",
            "unrecognized authentication option name: \"x\"",
        ),
        (
            "host all all all md5 map=m",
            "authentication option \"map\" is only valid for",
        ),
        (
            "host all all all md5 clientcert=verify-ca",
            "clientcert can only be configured for",
        ),
        (
            "hostssl all all all md5 clientcert=1",
            "invalid value for clientcert: \"1\"",
        ),
        (
            "hostssl all all all cert clientcert=verify-ca",
            "clientcert only accepts",
        ),
        (
            "hostssl all all all cert clientname=cn",
            "invalid value for clientname: \"cn\"",
        ),
        ("host all /( all trust", "invalid regular expression \"(\""),
        ("host all @absent all trust", "could not open file"),
        ("include absent", "could not open file"),
        (
            "include_dir absent",
            "could not open configuration directory",
        ),
    ] {
        let [theirs, ours] = pair.reload(format!("host all \\\n all all trust\n{line}\n"));
        assert!(
            theirs.contains(expected) && theirs.contains("line 3 of"),
            "{theirs}"
        );
        assert!(ours.contains(&format!("hba, line 3: {expected}")), "{ours}");
    }
    for log in pair.reload("# nothing\n") {
        assert!(log.contains("contains no entries"), "{log}");
    }
    assert_eq!(pair.agree(&attempts), before);
    assert_eq!(before[1], "in");
    assert_eq!(pair.ours.metrics().sum("walrelay_reload_failed"), 1.0);
    pair.reload(TRUSTING);
    assert_eq!(pair.ours.metrics().sum("walrelay_reload_failed"), 0.0);
}

fn with_rules(server: WalrelayBuilder, users: &Users, rules: &str) -> WalrelayBuilder {
    let path = users.path.with_file_name("hba");
    fs::write(&path, rules).unwrap();
    server.set("hba_file", path.to_str().unwrap())
}

#[test]
fn a_rule_grants_no_right() {
    let users = Users::with(&[&["ann", "--database", "postgres"]]);
    let rules = "host all,replication all all trust";
    let server = with_rules(users.guard(Walrelay::primary()), &users, rules).start();
    let ann = server.login("ann", None);
    ann.error("SELECT pg_reload_conf()")
        .is("42501", "permission denied");
    refusal(&ann.db("other")).is("42501", "permission denied for database");
    let physical = Conn::open(&ann, &[("replication", "true")]).unwrap_err();
    physical.is("42501", "physical");
    refusal(&server).is("28000", "role \"postgres\" does not exist");
}

#[test]
fn a_rule_that_could_admit_nobody_stops_the_start() {
    let users = Users::with(&[]);
    let tls = || crate::tls::serving("modern.crt", "modern.key");
    for (server, rules, expected) in [
        (
            Walrelay::primary(),
            "host all all all md5",
            "set users_file",
        ),
        (tls(), "hostssl all all all cert", "Set ssl_ca_file"),
        (tls(), "host all all all ldap", "not supported by walrelay"),
    ] {
        let said = with_rules(server, &users, rules)
            .create()
            .serve_command()
            .fails();
        assert!(said.contains("line 1") && said.contains(expected), "{said}");
    }
}

#[test]
fn a_relay_asks_its_upstream_about_a_user_whom_a_rule_trusts() {
    let upstream = crate::roles::upstream("all,replication");
    let users = Users::with(&[]);
    let own = as_user(&upstream, "relay").conninfo();
    for name in ["ann", "bob", "relay"] {
        users.add(&[name, "--all-databases", "--upstream", &own]);
    }
    let rules = "host all bob all scram-sha-256\nhost all all all trust";
    let relay = with_rules(users.guard(relay_of(&own)), &users, rules).start();
    let (ann, tables) = (
        relay.login("ann", None),
        "SELECT count(*) > 0 FROM pg_class",
    );
    ann.error(tables).is("28000", "gave no password");
    assert_eq!(as_user(&relay, "bob").value(tables), "t");
    assert_eq!(relay.login("relay", None).value(tables), "t");

    upstream.exec("ALTER ROLE ann PASSWORD 'new' VALID UNTIL '2001-01-01'");
    RecvLogical::new(Pg::V18, &ann, "anns").create("test_decoding");
    upstream.exec("ALTER ROLE ann NOLOGIN");
    refusal(&ann).is("28000", "not permitted to log in");
    upstream.exec("DROP ROLE ann");
    refusal(&ann).is("28000", "does not exist");

    // Without a users file, the only user is the role of the upstream connection.
    let bare = with_rules(relay_of(&upstream.conninfo()), &users, TRUSTING).start();
    assert_eq!(bare.value(tables), "t");
    refusal(&bare.login("bob", None)).is("28000", "does not exist");
}
