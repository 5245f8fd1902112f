//! A row filter's node tree on one line, then a row with a column on each line. The first column is
//! also the upstream's answer to every question.

use std::sync::Arc;

use walrelay_values::filter::{Answer, Answers, Arguments, Filter, Question};
use walrelay_values::{Encoding, OutputSettings};
use walrelay_wal::heap::Datum;
use walrelay_wire::{PgResult, PgVersion};

struct Upstream(Answer);

impl Answers for Upstream {
    fn get(&self, question: &Arc<Question>, arguments: &Arguments<'_>) -> PgResult<Option<Answer>> {
        let names = vec![b"name".to_vec(); question.names_query().matches(';').count()];
        question.statement(&names).expect("each name was given");
        question.key_with(arguments);
        let row = question.encode(arguments)?;
        assert_eq!(question.bind(&[&row, &row]).len(), arguments.len());
        Ok(Some(self.0.clone()))
    }
}

pub fn run(input: &[u8]) {
    let mut lines = input.split(|&byte| byte == b'\n');
    let settings = OutputSettings::new(PgVersion::V18, Encoding::UTF8);
    if let Ok(filter) = Filter::parse(lines.next().unwrap_or_default(), &[], &settings) {
        let upstream = Upstream(Answer::new(lines.clone().next()));
        let row: Vec<_> = lines.map(Datum::Inline).chain([Datum::Null]).collect();
        let _ = filter.matches(&row, &upstream);
    }
}
