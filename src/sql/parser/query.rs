//! SELECT and its clauses.

use walrelay_wire::PgResult;

use super::{MAX_RELATIONS, Parser, too_complex};
use crate::sql::ast::{Alias, Direction, Expr, Item, Join, Node, Select, Table};

impl Parser<'_> {
    fn count_relation(&mut self) -> PgResult<()> {
        self.relations += 1;
        if self.relations > MAX_RELATIONS {
            let detail = format!("A statement may have {MAX_RELATIONS} SELECTs and FROM items.");
            return Err(too_complex(detail));
        }
        Ok(())
    }

    pub(super) fn select(&mut self) -> PgResult<Box<Select>> {
        self.count_relation()?;
        self.refuse(&["WITH", "VALUES"])?;
        let select = if self.eat("(") {
            let select = self.select()?;
            self.expect(")")?;
            select
        } else {
            self.expect("select")?;
            self.clauses()?
        };
        self.refuse(&[
            "UNION",
            "INTERSECT",
            "EXCEPT",
            "WINDOW",
            "FETCH",
            "FOR UPDATE",
            "FOR SHARE",
        ])?;
        Ok(select)
    }

    fn clauses(&mut self) -> PgResult<Box<Select>> {
        self.refuse(&["DISTINCT ON"])?;
        let mut select = Box::<Select>::default();
        select.distinct = !self.eat("all") && self.eat("distinct");
        if !(self.at_end() || self.sees("from") || self.sees("where") || self.sees(")")) {
            select.items = self.list(Self::item)?;
        }
        self.refuse(&["INTO"])?;
        if self.eat("from") {
            let tables = self.list(Self::joined_table)?.into_iter();
            select.from = tables.reduce(|left, right| {
                Table::Join(Box::new(Join {
                    left,
                    right,
                    outer: false,
                    on: None,
                    using: Vec::new(),
                }))
            });
        }
        select.filter = self.clause("where")?;
        if self.eat("group by") {
            select.group_by = self.list(Self::expr)?;
        }
        select.having = self.clause("having")?;
        select.order_by = self.order_by()?;
        select.offset = self.clause("offset")?;
        if !self.eat("limit all") {
            select.limit = self.clause("limit")?;
        }
        if select.offset.is_none() {
            select.offset = self.clause("offset")?;
        }
        Ok(select)
    }

    pub(super) fn clause(&mut self, keyword: &str) -> PgResult<Option<Expr>> {
        self.eat(keyword).then(|| self.expr()).transpose()
    }

    pub(super) fn order_by(&mut self) -> PgResult<Vec<(Expr, Direction)>> {
        if !self.eat("order by") {
            return Ok(Vec::new());
        }
        self.list(|parser| {
            let key = parser.expr()?;
            let descending = !parser.eat("asc") && parser.eat("desc");
            let nulls_first =
                parser.eat("nulls first") || (!parser.eat("nulls last") && descending);
            Ok((
                key,
                Direction {
                    descending,
                    nulls_first,
                },
            ))
        })
    }

    fn item(&mut self) -> PgResult<Item> {
        let at = self.at();
        if self.eat("*") {
            return Ok(Item {
                expr: Expr::leaf(Node::Star(None), at),
                alias: None,
            });
        }
        Ok(Item {
            expr: self.expr()?,
            alias: self.alias_name()?,
        })
    }

    fn alias_name(&mut self) -> PgResult<Option<String>> {
        (self.eat("as") || self.sees_name())
            .then(|| self.label())
            .transpose()
    }

    fn names(&mut self) -> PgResult<Vec<String>> {
        self.expect("(")?;
        let names = self.list(Self::name)?;
        self.expect(")")?;
        Ok(names)
    }

    fn alias(&mut self) -> PgResult<Alias> {
        self.refuse(&["WITH ORDINALITY"])?;
        let name = self.alias_name()?;
        let columns = if name.is_some() && self.sees("(") {
            self.names()?
        } else {
            Vec::new()
        };
        Ok(Alias { name, columns })
    }

    fn joined_table(&mut self) -> PgResult<Table> {
        let mut left = self.table()?;
        loop {
            self.refuse(&[
                "RIGHT JOIN",
                "RIGHT OUTER JOIN",
                "FULL JOIN",
                "FULL OUTER JOIN",
                "NATURAL",
            ])?;
            let cross = self.eat("cross join");
            let outer = !cross && (self.eat("left join") || self.eat("left outer join"));
            if !(cross || outer || self.eat("join") || self.eat("inner join")) {
                return Ok(left);
            }
            let mut join = Join {
                left,
                right: self.table()?,
                outer,
                on: None,
                using: Vec::new(),
            };
            if !cross && self.eat("using") {
                join.using = self.names()?;
            } else if !cross {
                self.expect("on")?;
                join.on = Some(self.expr()?);
            }
            left = Table::Join(Box::new(join));
        }
    }

    fn table(&mut self) -> PgResult<Table> {
        self.count_relation()?;
        self.eat("lateral");
        if self.eat("(") {
            if !["select", "with", "values"]
                .iter()
                .any(|word| self.sees(word))
            {
                let join = self.joined_table()?;
                self.expect(")")?;
                return Ok(join);
            }
            let select = self.select()?;
            self.expect(")")?;
            return Ok(Table::Subquery {
                select,
                alias: self.alias()?,
            });
        }
        let at = self.at();
        self.eat("pg_catalog .");
        let mut name = self.name()?;
        if self.eat(".") {
            name = format!("{name}.{}", self.label()?);
        }
        if self.sees("(") {
            return Ok(Table::Function {
                call: self.call(name, at)?,
                alias: self.alias()?,
            });
        }
        Ok(Table::Named {
            name,
            alias: self.alias()?,
            at,
        })
    }
}
