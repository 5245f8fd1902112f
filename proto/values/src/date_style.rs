//! The value of the DateStyle setting: an output format, and an order of day, month and year.

use std::fmt;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct DateStyle {
    pub(crate) format: DateFormat,
    order: Order,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum DateFormat {
    #[default]
    Iso,
    Sql,
    Postgres,
    German,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
enum Order {
    Ymd,
    Dmy,
    #[default]
    Mdy,
}

impl DateStyle {
    /// Applies key words that name a format, an order or both. What they leave out stays as it is.
    /// The error is the detail that PostgreSQL gives.
    pub fn with<'a>(self, words: impl Iterator<Item = &'a str>) -> Result<DateStyle, String> {
        fn agrees<T: Copy + PartialEq>(part: &mut Option<T>, value: T) -> bool {
            *part.get_or_insert(value) == value
        }
        let (mut format, mut order) = (None, None);
        for word in words {
            let consistent = match word.to_ascii_lowercase().as_str() {
                "iso" => agrees(&mut format, DateFormat::Iso),
                "sql" => agrees(&mut format, DateFormat::Sql),
                "german" => agrees(&mut format, DateFormat::German),
                w if w.starts_with("postgres") => agrees(&mut format, DateFormat::Postgres),
                "ymd" => agrees(&mut order, Order::Ymd),
                w if w == "dmy" || w.starts_with("euro") => agrees(&mut order, Order::Dmy),
                "mdy" | "us" => agrees(&mut order, Order::Mdy),
                w if w.starts_with("noneuro") => agrees(&mut order, Order::Mdy),
                _ => return Err(format!("Unrecognized key word: \"{word}\".")),
            };
            if !consistent {
                return Err("Conflicting \"DateStyle\" specifications.".into());
            }
        }
        let implied = (format == Some(DateFormat::German)).then_some(Order::Dmy);
        Ok(DateStyle {
            format: format.unwrap_or(self.format),
            order: order.or(implied).unwrap_or(self.order),
        })
    }

    /// YMD prints as MDY does. Making them equal lets readers with either share their output.
    pub(crate) fn for_output(mut self) -> DateStyle {
        if self.order == Order::Ymd {
            self.order = Order::Mdy;
        }
        self
    }

    #[inline]
    pub(crate) fn day_first(self) -> bool {
        self.order == Order::Dmy
    }
}

/// As SHOW prints it.
impl fmt::Display for DateStyle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let format = ["ISO", "SQL", "Postgres", "German"][self.format as usize];
        write!(
            f,
            "{format}, {}",
            ["YMD", "DMY", "MDY"][self.order as usize]
        )
    }
}
