use std::cell::RefCell;

use proptest::prelude::*;

use super::*;
use crate::Encoding;
use walrelay_wire::PgVersion;

/// `10 / a > 1 OR b IS NULL`, with the fields that are not read left out.
const FILTER: &str = "{BOOLEXPR :boolop or :args ({OPEXPR :opno 521 :opfuncid 147 :inputcollid 0 \
    :args ({OPEXPR :opno 528 :opfuncid 154 :inputcollid 0 :args ({CONST :consttype 23 :constlen 4 \
    :constisnull false :constvalue 4 [ 10 0 0 0 0 0 0 0 ]} {VAR :varattno 1 :vartype 23 \
    :varcollid 0 :varnullingrels (b)})} {CONST :consttype 23 :constlen 4 :constisnull false \
    :constvalue 4 [ 1 0 0 0 0 0 0 0 ]})} {NULLTEST :arg {VAR :varattno 2 :vartype 3802 \
    :varcollid 0} :nulltesttype 0 :argisrow false})}";

/// Has no answers, and notes the statements that it is asked for, with `?` for each name.
#[derive(Default)]
struct Silent(RefCell<Vec<String>>);

impl Answers for Silent {
    fn get(&self, question: &Arc<Question>, _: &Arguments<'_>) -> PgResult<Option<Answer>> {
        let names = vec![b"?".to_vec(); question.names_query().matches(';').count()];
        let statement = String::from_utf8_lossy(&question.statement(&names)?).into_owned();
        self.0.borrow_mut().push(statement);
        Ok(None)
    }
}

fn parse(text: impl AsRef<[u8]>) -> PgResult<Filter> {
    let settings = OutputSettings::new(PgVersion::V18, Encoding::UTF8);
    Filter::parse(text.as_ref(), &[], &settings)
}

#[test]
fn null_fails_a_filter_and_errors_are_kept() {
    let filter = parse(FILTER).unwrap();
    let matches = |row: [Datum<'_>; 2]| filter.matches(&row, &Silent::default());
    let [zero, five, six] = [0i32, 5, 6].map(i32::to_le_bytes);
    let other = Datum::Inline(b"x");
    assert_eq!(matches([Datum::Inline(&five), other]), Ok(Some(true)));
    assert_eq!(matches([Datum::Inline(&six), other]), Ok(Some(false)));
    assert_eq!(matches([Datum::Null, other]), Ok(Some(false)));
    assert_eq!(matches([Datum::Null, Datum::Null]), Ok(Some(true)));
    let error = matches([Datum::Inline(&zero), other]).unwrap_err();
    assert_eq!(error.code, SqlState::DIVISION_BY_ZERO);
}

#[test]
fn only_the_term_with_an_unknown_function_is_asked() {
    let (filter, asked) = (
        parse(FILTER.replace("154", "4321")).unwrap(),
        Silent::default(),
    );
    assert_eq!(filter.matches(&[Datum::Null; 2], &asked), Ok(None));
    assert_eq!(
        asked.0.take(),
        ["SELECT (((CAST(E'10' AS ?))?(c1))?(CAST(E'1' AS ?))) \
          FROM (SELECT unnest($1::?[]) AS c1) AS r"]
    );
}

#[test]
fn what_nests_deeply_is_left_to_the_upstream() {
    let negated = |times| {
        let open = "{BOOLEXPR :boolop not :args (".repeat(times);
        let filter =
            parse(open + "{VAR :varattno 1 :vartype 16 :varcollid 0}" + &")}".repeat(times));
        filter?.matches(&[Datum::Inline(&[0])], &Silent::default())
    };
    assert_eq!(negated(compile::MAX_DEPTH - 1), Ok(Some(true)));
    assert_eq!(negated(50_000), Ok(None));
}

proptest! {
    #[test]
    fn a_damaged_filter_never_panics(at in 0..FILTER.len(), byte: u8, cut: bool) {
        let mut text = FILTER.as_bytes().to_vec();
        text[at] = byte;
        text.truncate(if cut { at } else { text.len() });
        let row = [Datum::Inline(&[3, 0, 0, 0]), Datum::Null];
        let outcome = parse(&text).and_then(|filter| filter.matches(&row, &Silent::default()));
        prop_assert!(!cut || outcome.is_err());
    }
}
