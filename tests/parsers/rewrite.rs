//! The rewriter of statements that use a relay's views and functions.

use walrelay::lexer::Lexer;
use walrelay::passthrough::rewrite::{Settings, definition_warning, rewrite, with_arguments_of};
use walrelay::passthrough::route::{Route, statements};

pub fn run(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let settings = Settings {
        scope: "w.s".into(),
        notes: "w.notes".into(),
    };
    for standard_strings in [true, false] {
        for (sql, route) in statements(&text, standard_strings) {
            definition_warning(sql, standard_strings);
            let Ok(Some(rewritten)) = rewrite(sql, standard_strings, &settings) else {
                continue;
            };
            let is_slot_sync = sql.starts_with("SELECT slot_name, plugin, confirmed_flush_lsn");
            assert!(
                route != Route::Upstream || is_slot_sync,
                "routing missed a use"
            );
            let queries = rewritten.calls.iter().flat_map(|call| &call.arguments);
            for query in queries.chain([&rewritten.sql]) {
                let mut tokens = Lexer::new(query).with_standard_strings(standard_strings);
                assert!(tokens.all(|token| token.is_ok()), "an edit broke a token");
                let _ = with_arguments_of(sql, query, standard_strings);
            }
            let position = rewritten.original_position(sql, rewritten.sql.len() / 2);
            assert!(position <= sql.chars().count() + 1);
        }
    }
}
