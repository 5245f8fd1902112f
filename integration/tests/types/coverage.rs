//! No type of PostgreSQL or its contrib is left unaccounted for.

use walrelay_integration::Pg;
use walrelay_integration::differential::Rig;

const DOCS: &str = include_str!("../../../docs/compatibility.md");

/// The names in the first column of the table under a heading of the docs, whose rows must all
/// have a second.
fn listed_under(heading: &str) -> Vec<&'static str> {
    let section = DOCS.split_once(heading).expect("the heading").1;
    let rows = section.lines().skip_while(|line| !line.starts_with('|'));
    let mut names = Vec::new();
    for row in rows.take_while(|line| line.starts_with('|')).skip(2) {
        let cells: Vec<_> = row.split('|').collect();
        assert!(cells[2].trim().len() > 10, "no reason in {row}");
        names.extend(cells[1].split('`').skip(1).step_by(2));
    }
    names
}

#[track_caller]
fn assert_documented(uncompared: &[String]) {
    let unsupported = listed_under("### Unsupported types");
    let is_listed = |name: &&String| unsupported.contains(&name.as_str());
    let forgotten: Vec<_> = uncompared.iter().filter(|name| !is_listed(name)).collect();
    assert!(
        forgotten.is_empty(),
        "neither compared nor documented: {forgotten:?}"
    );
}

#[test]
fn every_builtin_type_is_compared_or_documented_as_unsupported() {
    for pg in Pg::ALL {
        let rig = Rig::shared(pg);
        rig.upstream
            .exec(&[crate::SAMPLING, crate::SAMPLES].concat());
        // Arrays, domains and composites are made of these, and no column can have a pseudo-type. Two
        // types have the next test to themselves.
        let uncompared = rig.upstream.rows(
            "SELECT typname FROM pg_type t WHERE oid < 16384 AND typtype NOT IN ('c', 'd', 'p')
             AND NOT EXISTS (SELECT FROM pg_type WHERE typarray = t.oid)
             AND NOT EXISTS (SELECT FROM samples WHERE to_regtype(type) = t.oid)
             AND typname NOT IN ('aclitem', 'pg_node_tree') ORDER BY 1",
        );
        assert_documented(&uncompared);
    }
}

#[test]
fn every_type_of_contrib_is_compared_or_documented_as_unsupported() {
    for pg in Pg::ALL {
        let upstream = pg.cluster().start();
        upstream.exec(&[crate::SAMPLING, crate::extensions::SAMPLES].concat());
        // The other extensions that come with PostGIS are large, and not part of contrib.
        upstream.exec(
            "DO $$ DECLARE wanted name; BEGIN
                FOR wanted IN SELECT name FROM pg_available_extensions WHERE name !~ '^(postgis.|address_st)'
                LOOP EXECUTE format('CREATE EXTENSION IF NOT EXISTS %I CASCADE', wanted); END LOOP;
            END $$",
        );
        let uncompared = upstream.rows(
            "SELECT typname FROM pg_type t WHERE typtype <> 'c'
             AND oid IN (SELECT objid FROM pg_depend WHERE classid = t.tableoid AND deptype = 'e')
             AND NOT EXISTS (SELECT FROM pg_type WHERE typarray = t.oid)
             AND NOT EXISTS (SELECT FROM samples WHERE to_regtype(type) = t.oid) ORDER BY 1",
        );
        assert!(uncompared.contains(&"gtrgm".to_owned()));
        assert_documented(&uncompared);
    }
}

/// One has no binary form and the other no input function, so they cannot be samples.
#[test]
fn grants_and_node_trees_are_printed() {
    for pg in Pg::ALL {
        let rig = Rig::shared(pg);
        rig.upstream
            .exec("CREATE PUBLICATION everything FOR ALL TABLES");
        let pair = rig.pair("pgoutput");
        rig.upstream.exec(
            "CREATE TABLE t AS SELECT 'relay=r*w/postgres'::aclitem, proargdefaults
             FROM pg_proc WHERE proname = 'make_interval'",
        );
        for options in [crate::TEXT, crate::BINARY] {
            pair.compare(options)
                .shows(&["relay=r*w/postgres", "{CONST"]);
        }
    }
}
