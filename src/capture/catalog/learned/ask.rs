//! The questions to the upstream. They change nothing there, and any role may ask them.

use std::sync::Arc;

use walrelay_values::{CharMap, Encoding, MoneyFormat};
use walrelay_wire::{PgError, PgResult, SqlState};

use crate::blocking::blocking;
use crate::pgclient::{Client, quote_literal};

/// One for each direction.
pub type Maps = [Arc<CharMap>; 2];

/// So many characters keep a statement to some tens of milliseconds.
const BATCH: usize = 2000;

/// Gives a row for each of the characters, with NULL if it has no equivalent. `convert` has no
/// other way to say that than an error, and only PL/pgSQL catches one before it is logged.
const CONVERT: &str = "
    DO $$ DECLARE
        one text;
        answers bytea[] := '{}';
    BEGIN
        FOREACH one IN ARRAY string_to_array(:characters, ',') LOOP
            BEGIN
                answers := array_append(answers, convert(decode(one, 'hex'), :from, :to));
            EXCEPTION WHEN untranslatable_character OR character_not_in_repertoire THEN
                answers := array_append(answers, NULL);
            END;
        END LOOP;
        PERFORM set_config('walrelay.answers', answers::text, true);
    END $$;
    SELECT encode(unnest(current_setting('walrelay.answers')::bytea[]), 'hex')";

fn odd_answer() -> PgError {
    PgError::new(SqlState::PROTOCOL_VIOLATION, "its answer makes no sense")
}

/// If one of the encodings is UTF8, it must be the second.
pub async fn maps(client: &mut Client, (first, second): (Encoding, Encoding)) -> PgResult<Maps> {
    let there = map(client, (first, second), None).await?;
    let back = map(client, (second, first), Some(there.clone())).await?;
    Ok([there, back])
}

async fn map(
    client: &mut Client,
    (from, to): (Encoding, Encoding),
    opposite: Option<Arc<CharMap>>,
) -> PgResult<Arc<CharMap>> {
    let sql = (CONVERT.replace(":from", &quote_literal(from.name())))
        .replace(":to", &quote_literal(to.name()));
    let candidates = blocking(move || CharMap::candidates(from, opposite.as_deref())).await;
    let mut entries = Vec::new();
    for batch in candidates.chunks(BATCH) {
        let list = Vec::from_iter(batch.iter().map(hex::encode)).join(",");
        let sql = sql.replace(":characters", &quote_literal(&list));
        let rows = client.query(&sql).await.map_err(explain)?;
        if rows.len() != batch.len() {
            return Err(odd_answer());
        }
        for (character, row) in batch.iter().zip(rows) {
            if let Some(Some(answer)) = row.first() {
                let answer = hex::decode(answer).map_err(|_| odd_answer())?;
                entries.push((character.clone(), answer));
            }
        }
    }
    let map = CharMap::new((from, to), entries);
    map.map(Arc::new).ok_or_else(odd_answer)
}

fn explain(error: PgError) -> PgError {
    match error.code {
        SqlState::INSUFFICIENT_PRIVILEGE | SqlState::UNDEFINED_OBJECT => error.with_hint(
            "The relay's role needs USAGE on language plpgsql in this database, until it has \
             learned the conversion.",
        ),
        _ => error,
    }
}

/// The samples for a [`MoneyFormat`], in the database's encoding.
pub async fn money(client: &mut Client, locale: &str) -> PgResult<[Vec<u8>; 2]> {
    let (locale, amount) = (quote_literal(locale), MoneyFormat::SAMPLE);
    let sql = format!("SET lc_monetary = {locale}; VALUES ({amount}::money), ((-{amount})::money)");
    let mut samples = Vec::new();
    let keep = |row: &[Option<&[u8]>]| {
        samples.extend(row.iter().flatten().map(|text| text.to_vec()));
        Ok(())
    };
    client.query_each(&sql, keep).await?;
    samples.try_into().map_err(|_| odd_answer())
}
