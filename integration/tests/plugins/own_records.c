/* Writes WAL as a table access method with a resource manager of its own does. */
#include "postgres.h"

#include "access/table.h"
#include "access/xact.h"
#include "access/xlog_internal.h"
#include "access/xloginsert.h"
#include "fmgr.h"
#include "storage/bufmgr.h"
#include "utils/rel.h"

PG_MODULE_MAGIC;

static const RmgrData manager = {.rm_name = "own_records"};

void _PG_init(void) { RegisterCustomRmgr(RM_EXPERIMENTAL_ID, &manager); }

/* own_record(table, names_page): the table must have a page. */
PG_FUNCTION_INFO_V1(own_record);
Datum own_record(PG_FUNCTION_ARGS) {
    Relation table = table_open(PG_GETARG_OID(0), RowExclusiveLock);
    Buffer buffer = ReadBuffer(table, 0);

    GetCurrentTransactionId();
    LockBuffer(buffer, BUFFER_LOCK_EXCLUSIVE);
    MarkBufferDirty(buffer);
    XLogBeginInsert();
    XLogRegisterData("row", 3);
    if (PG_GETARG_BOOL(1))
        XLogRegisterBuffer(0, buffer, REGBUF_STANDARD);
    XLogInsert(RM_EXPERIMENTAL_ID, 0);
    UnlockReleaseBuffer(buffer);
    table_close(table, NoLock);
    PG_RETURN_VOID();
}
