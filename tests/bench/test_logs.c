/* The log readers, on files as people save them. */
#include "bench/logs/clicks.h"
#include "kvstore/base/text.h"
#include "tests/support/process.h"
#include "tests/support/testing.h"

#include <math.h>
#include <string.h>
#include <unistd.h>

enum { MAX_EXAMPLES = 8 };

typedef struct reading {
    example examples[MAX_EXAMPLES];
    size_t count;
    log_schema schema;
    char notes[512];
} reading;

static char *folder;
static char first_path[512], second_path[512];

/* `mode` is zlib's: wT writes the bytes as they are. */
static void save(const char *path, const char *mode, const char *bytes, size_t size)
{
    gzFile file = gzopen(path, mode);
    assert_int_equal(gzwrite(file, bytes, (unsigned)size), size);
    assert_int_equal(gzclose(file), Z_OK);
}

static status read_files(size_t files, click_options options, reading *got)
{
    const char *paths[] = {first_path, second_path};
    *got = (reading){0};
    options.notes = fmemopen(got->notes, sizeof got->notes, "w");
    click_log clicks = {0};
    status result = clicks_open(&clicks, paths, files, &options);
    for (bool found = true; result == STATUS_OK && found; got->count += found) {
        example read = {0};
        result = clicks_next(&clicks, &read, &found);
        if (found && got->count < MAX_EXAMPLES) got->examples[got->count] = read;
    }
    got->schema = clicks.reader.layout.schema;
    clicks_close(&clicks);
    assert_int_equal(fclose(options.notes), 0);
    return result;
}

static const click_options usual = {.liked = NAN};

static status read_text(const char *log, reading *got)
{
    save(first_path, "wT", log, strlen(log));
    return read_files(1, usual, got);
}

static void assert_same(const reading *a, const reading *b)
{
    assert_int_equal(a->count, b->count);
    assert_true(schemas_match(&a->schema, &b->schema));
    assert_memory_equal(a->examples, b->examples, sizeof a->examples);
}

#define HEADER "userId,movieId,rating,timestamp\n"
#define ROWS "7,5000000000,4.5,1000000000\n8,12,3.5,1000000060\n"

static void assert_is_the_two_ratings(const reading *got)
{
    const example expected[] = {{1, 1e9, {7, 5000000000}}, {0, 1e9 + 60, {8, 12}}};
    assert_string_equal(got->schema.format_name, "movielens");
    assert_int_equal(got->count, 2);
    assert_memory_equal(got->examples, expected, sizeof expected);
}

static void every_way_to_save_ratings_reads_alike(void **state)
{
    (void)state;
    static const char *const logs[] = {
        HEADER ROWS,
        ROWS,
        "7::5000000000::4.5::1000000000\n8::12::3.5::1000000060",
        "7\t5000000000\t4,5\t1000000000\r8\t12\t3,5\t1000000060\r",
        "USERID;MOVIEID;RATING;TIMESTAMP\n7;5000000000;4,5;1000000000\n8;12;3,5;1000000060\n",
        "Timestamp,Rating,Item ID,user_id\n1000000000,4.5,5000000000,7\n1000000060,3.5,12,8\n",
        "\xef\xbb\xbf\"userId\",\"movieId\",\"rating\",\"timestamp\"\r\n"
        "\"7\",\"5000000000\",\"4,5\",\"1000000000\"\r\n\"8\",\"12\",\"3,5\",\"1000000060\"\r\n",
        "\xef\xbb\xbf" ROWS,
        "user_id:token\titem_id:token\trating:float\ttimestamp:float\n"
        "7\t5000000000\t4.5\t1000000000.0\n8\t12\t3.5\t1000000060.0\n",
        "7;5.000.000.000;4,5;1000000000\n8;12;3,5;1000000060\n",
        "7,\"5,000,000,000\",4.5,1000000000\n8,12,3.5,1000000060\n",
        "7 5000000000 4.5 1000000000\n8 12 3.5 1000000060\n",
        "User ratings by movie\nuser  item        rating  time\n"
        "   7  \"5000000000\"  4,5  1000000000 \n   8  12  3,5  1000000060\n",
        HEADER "7.000E+00,5.000000000e+09,4.500E+00,1.000000000E+09\n8,1.200E+01,3.5,1000000060\n",
        "\n  \n" HEADER "\n7,5000000000,4.5,1000000000\n,,,\n\t\n8,12,3.5,1000000060\n\n",
        "Report,Ratings\nRows,2\n" HEADER ROWS,
        "Ratings, spring\nExported,on,a,Monday\n\n" HEADER ROWS,
        " 7 , 5000000000 ,4.5\xc2\xa0, 1000000000,\n008,12.0,3.50,1000000060,\n",
        ",title,user,movie,rating,time\n0,\"Up, \"\"again\"\"\",7,5000000000,4.5,1000000000000\n"
        "1,,8,12,3.5,1000000060000\n",
        HEADER "7,5000000000,4.5,2001-09-09 01:46:40\n8,12,3.5,2001-09-09T03:47:40.000+02:00\n",
        HEADER "7,5000000000,4.5,1000000000\n\xef\xbb\xbf" HEADER "8,12,3.5,1000000060\n",
    };
    for (size_t i = 0; i < COUNT_OF(logs); i++) {
        reading got;
        assert_ok(read_text(logs[i], &got));
        assert_is_the_two_ratings(&got);
        save(first_path, "w", logs[i], strlen(logs[i]));
        assert_ok(read_files(1, usual, &got));
        assert_is_the_two_ratings(&got);
    }
}

static void skipped_lines_are_named(void **state)
{
    (void)state;
    reading got;
    assert_ok(read_text("\nRatings\n" HEADER ROWS HEADER, &got));
    assert_non_null(strstr(got.notes, "line 2: skipped a title"));
    assert_non_null(strstr(got.notes, "line 6: skipped a second header"));
    assert_ok(read_text(HEADER ROWS, &got));
    assert_ok(read_files(1, (click_options){.liked = 4}, &got));
    assert_string_equal(got.notes, "");
}

static void each_guess_is_named(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {ROWS, "no header, so took the columns as user,item,rating,time; --columns"},
        {HEADER ROWS, "a rating of 4 or more out of 5"},
        {"1,2,9\n", "a rating of 8 or more out of 10"},
        {"1,2,1\n1,3,0\n", "took the ratings as labels"},
        {HEADER "1,2,3,1000000000000\n", "as milliseconds"},
        {"shop,clk,ad\na,1,b\n", "took column 2 as the label, and ad, shop as ids"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        reading got;
        assert_ok(read_text(cases[i][0], &got));
        assert_non_null(strstr(got.notes, cases[i][1]));
    }
}

static status read_columns(const char *columns, const char *log, reading *got)
{
    save(first_path, "wT", log, strlen(log));
    return read_files(1, (click_options){.liked = NAN, .columns = columns}, got);
}

static void any_label_with_categories_is_read(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {NULL, "clk,ad,shop,user,time\n1,3,4,5,60\n0,6,7,8,90\n"},
        {NULL, "id;User;Shop;Ad;Timestamp;is_click\n1;5;4;3;60;TRUE\n2;8;7;6;90;FALSE\n"},
        {NULL, "label:float\tad:token\tprice:float\tshop:token\tuser:token\ttimestamp:float\n"
               "1\t3\t0.5\t4\t5\t60\n0\t6\t0.7\t7\t8\t90\n"},
        {"time,ad,-,shop,user,label", "60,3,x,4,5,1\n90,6,y,7,8,0\n"},
        {"time, ad, -, shop, user, label,", "when a b c d bought\n60 3 x 4 5 1\n"
                                            "when a b c d bought\n90 6 y 7 8 0\n"},
        {"ad,shop,user,rating,time", "Spring||||\na|b|c|stars|at\n3|4|5|9|60\n6|7|8|2|90\n"},
    };
    const example expected[] = {{1, 60, {3, 4, 5}}, {0, 90, {6, 7, 8}}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        reading got;
        assert_ok(read_columns(cases[i][0], cases[i][1], &got));
        assert_true(got.count == 2 && got.schema.field_count == 3);
        assert_int_equal(schema_find(&got.schema, "Shop"), 1);
        assert_memory_equal(got.examples, expected, sizeof expected);
    }
}

static void public_logs_are_read_as_published(void **state)
{
    (void)state;
    static const struct {
        const char *log;
        double liked;
    } cases[] = {
        {"click,101,109_14\n1,3,4\n0,6,7\n", NAN},       /* Ali-CCP */
        {"item,user,label\n3,4,5\n6,7,2\n", 4},          /* LibRecommender */
        {"label,a,b\n+1,3,4\n-1,6,7\n", 1},              /* libsvm's labels */
        {"user_id,book_id,rating\n4,3,5\n7,6,2\n", NAN}, /* goodbooks */
    };
    const example expected[] = {{1, 0, {3, 4}}, {0, 0, {6, 7}}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        reading got;
        save(first_path, "wT", cases[i].log, strlen(cases[i].log));
        assert_ok(read_files(1, (click_options){.liked = cases[i].liked}, &got));
        assert_true(got.count == 2 && got.schema.field_count == 2);
        assert_memory_equal(got.examples, expected, sizeof expected);
    }
}

static void ids_need_no_label(void **state)
{
    (void)state;
    static const char *const logs[] = {
        "cart,item,user\n3,4,5\n6,7,8\n",
        "cart,history,shop\n3,4,5\n6,7,8\n",
        "Orders, May;;\n\nShop;Cart;History\n\n5;3;4\n8;6;7\n",
        "Exported,today\ncart\thistory\tshop\n3\t4\t5\ncart\thistory\tshop\n6\t7\t8\n",
    };
    const example expected[] = {{1, 0, {3, 4, 5}}, {1, 0, {6, 7, 8}}};
    for (size_t i = 0; i < COUNT_OF(logs); i++) {
        reading got;
        save(first_path, "wT", logs[i], strlen(logs[i]));
        assert_ok(read_files(1, (click_options){.liked = NAN, .ids_only = true}, &got));
        assert_true(got.count == 2 && schema_find(&got.schema, "cart") == 0);
        assert_memory_equal(got.examples, expected, sizeof expected);
        assert_non_null(strstr(got.notes, "took the header's cart, "));
        assert_refused(read_files(1, usual, &got), STATUS_INVALID_ARGUMENT, "and no label");
    }
    reading got;
    static const char bad_date[] = "cart,shop,time\n1,2,01/02/2024\n";
    save(first_path, "wT", bad_date, strlen(bad_date));
    assert_refused(read_files(1, (click_options){.liked = NAN, .ids_only = true}, &got),
                   STATUS_INVALID_ARGUMENT, "line 2: column 3 (timestamp)");
}

static void columns_that_do_not_fit_are_refused(void **state)
{
    (void)state;
    static const char *const cases[][3] = {
        {"user,item", "1,2\n", "must name a `label` or a `rating`"},
        {"label,-", "1,2\n", "--columns: no column holds ids"},
        {"label,a,A", "1,2,3\n", "--columns: A is named twice"},
        {"label,rating,a", "1,2,3\n", "--columns: columns 1 (label) and 2 (rating) mean the same"},
        {"label,a", "1,2,3\n", "line 1: expected the 2 columns that --columns names"},
        {"label,a", "y,x\n1,2\nyes,3\n", "line 3: column 1 (click): expected 0 or 1, not 'yes'"},
        {NULL, "1,a,b,c,d\n", "--columns names the columns of any other log"},
        {NULL, "1,a,b\n", "--columns names the columns of any other log"},
    };
    reading got;
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_refused(read_columns(cases[i][0], cases[i][1], &got), STATUS_INVALID_ARGUMENT,
                       cases[i][2]);
}

static void bad_lines_are_refused_with_their_number(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"", "the log is empty"},
        {HEADER ROWS "\n9,1,good,5\n", "line 5: column 3 (rating): expected a number, not 'good'"},
        {HEADER ROWS "9,1,nan,5\n", "line 4: column 3 (rating)"},
        {HEADER ROWS "9,1,55,5\n", "line 4: the rating 55 is not from 0 to 10"},
        {HEADER ROWS "9,1,4\n", "line 4: expected 4 columns, not 3"},
        {HEADER "9,1,4,5,1000\n", "line 2: expected 4 columns, not 5; a value with a comma"},
        {HEADER "9,,4,5\n", "line 2: column 2 (item): expected an id"},
        {HEADER "9,1.23E+11,4,5\n", "line 2: column 2 (item): expected an id that a spreadsheet"},
        {HEADER "9,1,4,1.36E+09\n", "line 2: column 4 (timestamp)"},
        {HEADER "9,1,4,01/02/2024\n", "line 2: column 4 (timestamp)"},
        {HEADER "9,1,4,2023-02-30\n", "line 2: column 4 (timestamp)"},
        {HEADER "\"9,1,4,5\n", "line 2: a quote is not closed"},
        {HEADER "\"9\"x,1,4,5\n", "line 2: text follows a closing quote"},
        {"9,1,oops,5\n" ROWS, "line 1: column 3 (rating)"},
        {"\nsome words\n" ROWS, "line 2: expected the header or a row"},
        {"userId,movieId,stars,timestamp\n" ROWS, "line 1: the header has no rating column"},
        {"user,movie,item,rating\n", "line 1: columns 2 (movie) and 3 (item) mean the same"},
        {"user,item,label\n1,2,5\n",
         "line 2: column 3 (click): expected 0 or 1, not '5'; for ratings, say with --liked"},
        {"Report,Ratings\nuser,movie,item,rating\n", "line 2: columns 2 (movie) and 3"},
        {"label,I1,I2\n", "line 1: the header has no I3 column"},
        {"id,click,hour,site\n1,2,14102100,a\n", "line 2: column 2 (click): expected 0 or 1"},
        {"id,click,hour,site\n1,1,14102125,a\n", "line 2: column 3 (hour)"},
        {"\xff\xfeu", "UTF-16"},
        {"PK\x03\x04", "zip"},
    };
    reading got;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_refused(read_text(cases[i][0], &got), STATUS_INVALID_ARGUMENT, cases[i][1]);
        assert_non_null(strstr(status_message(), first_path));
    }
    static const char with_zero[] = ROWS "9,1,4,5\0,6\n";
    save(first_path, "wT", with_zero, sizeof with_zero - 1);
    assert_refused(read_files(1, usual, &got), STATUS_INVALID_ARGUMENT, "line 3: the line has a z");
    assert_int_equal(unlink(first_path), 0);
    assert_refused(read_files(1, usual, &got), STATUS_IO_ERROR, "No such file");
}

static void ids_may_be_text_or_wide(void **state)
{
    (void)state;
    static const char *const ids[] = {
        "0",  "4294967296",          "18446744073709551615", "ann", "Ann", "18446744073709551616",
        "-2", "18446744073709551617"};
    text log = {0};
    for (size_t i = 0; i < COUNT_OF(ids); i++) text_append(&log, "%s,%s,1,1\n", ids[i], ids[i]);
    reading got;
    assert_ok(read_text(log.bytes.data, &got));
    buffer_free(&log.bytes);
    assert_int_equal(got.examples[2].ids[0], UINT64_MAX);
    for (size_t i = 0; i < COUNT_OF(ids); i++)
        for (size_t j = 0; j < COUNT_OF(ids); j++)
            assert_int_equal(got.examples[i].ids[0] == got.examples[j].ids[1], i == j);
}

/* Line ends fall on every side of the reader's buffer. */
static void lines_are_read_up_to_their_limit(void **state)
{
    (void)state;
    enum { LINES = 30 };
    text log = {0};
    for (int i = 0; i < LINES; i++) text_append(&log, "%*s\r\n", MAX_LINE_BYTES - i % 4, "1,2,3,4");
    reading got;
    assert_ok(read_text(log.bytes.data, &got));
    assert_int_equal(got.count, LINES);
    text_append(&log, "%*s\r\n", MAX_LINE_BYTES + 1, "1,2,3,4");
    assert_refused(read_text(log.bytes.data, &got), STATUS_INVALID_ARGUMENT,
                   "line 31: the line is longer than the limit of 65536");
    save(first_path, "w", log.bytes.data, (size_t)10 * MAX_LINE_BYTES);
    assert_int_equal(truncate(first_path, 500), 0);
    assert_refused(read_files(1, usual, &got), STATUS_CORRUPT, "the gzip data is cut short");
    buffer_free(&log.bytes);
}

static void a_line_without_end_is_refused_early(void **state)
{
    (void)state;
    text log = {0};
    text_append(&log, "1,2,3,4\n%*s", 2 * MAX_LINE_BYTES, "1");
    save(first_path, "wT", log.bytes.data, strlen(log.bytes.data));
    assert_int_equal(truncate(first_path, (off_t)(256 * GIB)),
                     0); /* a hole, which takes no space */
    reading got;
    resources_cap();
    assert_refused(read_files(1, usual, &got), STATUS_INVALID_ARGUMENT,
                   "line 2: the line is longer than the limit");
    resources_uncap();
    buffer_free(&log.bytes);
}

static void the_scale_is_found_or_given(void **state)
{
    (void)state;
    reading got;
    assert_ok(read_text("1,10,1\n1,11,0\n", &got));
    assert_true(got.examples[0].label && !got.examples[1].label);
    assert_ok(read_text("1,1,4,1\n1,1,7,2\n1,1,8,3\n", &got));
    assert_true(!got.examples[0].label && !got.examples[1].label && got.examples[2].label);
    assert_ok(read_files(1, (click_options){.liked = 7}, &got));
    assert_true(!got.examples[0].label && got.examples[1].label && got.examples[2].label);

    text log = {0};
    for (int i = 0; i < 10000; i++) text_append(&log, "1,1,5,1\n");
    text_append(&log, "1,1,9,1\n");
    assert_refused(read_text(log.bytes.data, &got), STATUS_INVALID_ARGUMENT,
                   "line 10001: the rating 9 is not from 0 to 5");
    buffer_free(&log.bytes);
}

static void sorting_spans_files_and_keeps_ties_in_order(void **state)
{
    (void)state;
    static const char second[] = "rating;user;item;time\n1;1;0;10\n1;3;0;20\n";
    save(second_path, "w", second, strlen(second));
    reading got;
    assert_ok(read_text("4,0,1,30\n2,0,1,20\n", &got));
    assert_non_null(strstr(got.notes, "--sort"));
    assert_ok(read_files(2, (click_options){.liked = NAN, .sort = true}, &got));
    assert_int_equal(got.count, 4);
    for (size_t i = 0; i < got.count; i++) assert_int_equal(got.examples[i].ids[0], i + 1);

    assert_ok(read_text("click,hour\n1,14102100\n", &got));
    assert_refused(read_files(2, usual, &got), STATUS_INVALID_ARGUMENT, "not those of the avazu");
}

/* Reads one Criteo row: the label, `first`, the counts 11 to 22, and ids. The last id is empty. */
static status read_criteo(const char *separator, bool header, bool reversed, const char *first,
                          reading *got)
{
    text log = {0};
    for (int line = !header; line < 2; line++) {
        for (int place = 0; place < 40; place++) {
            int column = reversed ? 39 - place : place;
            if (line == 0 && column > 0)
                text_append(&log, "%s%d", column < 14 ? "I" : "c", column - (column < 14 ? 0 : 13));
            else if (column <= 1)
                text_append(&log, "%s", line == 0 ? "Label" : column == 0 ? "1" : first);
            else if (column < 39)
                text_append(&log, column < 14 ? "%d" : "a%xe", 9 + column);
            text_append(&log, "%s", place < 39 ? separator : "\n");
        }
    }
    status result = read_text(log.bytes.data, got);
    buffer_free(&log.bytes);
    return result;
}

static void criteo_reads_alike_in_any_column_order(void **state)
{
    (void)state;
    reading clean, got;
    assert_ok(read_criteo("\t", false, false, "1000", &clean));
    assert_string_equal(clean.schema.format_name, "criteo");
    assert_int_equal(clean.schema.field_count, 39);
    assert_true(clean.count == 1 && clean.examples[0].label == 1 && !clean.schema.has_times);
    assert_int_equal(clean.examples[0].ids[0], 49); /* 2 + ln(1000)^2 */
    assert_ok(read_criteo(",", true, true, "1000.0", &got));
    assert_same(&got, &clean);
    assert_ok(read_criteo(";", true, false, "1001,0", &got));
    assert_same(&got, &clean);
    assert_ok(read_criteo("\t", false, false, "1.000E+03", &got));
    assert_same(&got, &clean);
    assert_refused(read_criteo(";", true, false, "1,000", &got), STATUS_INVALID_ARGUMENT,
                   "line 2: column 2 (i1): expected a number that cannot be read as having a th");
}

static void avazu_reads_alike_with_and_without_its_header(void **state)
{
    (void)state;
#define AVAZU_ROW                                                                                  \
    "18000000000000000001,1,14102105,1005,0,aa01,bb02,cc03,dd04,ee05,ff06,a107,b208,c309,1,2,"     \
    "15706,320,50,1722,0,35,-1,79\n"
    reading clean, got;
    assert_ok(read_text("note,id,click,hour,C1,banner_pos,site_id,site_domain,site_category,app_id,"
                        "app_domain,app_category,device_id,device_ip,device_model,device_type,"
                        "device_conn_type,C14,C15,C16,C17,C18,C19,C20,C21\nseen," AVAZU_ROW,
                        &clean));
    assert_string_equal(clean.schema.format_name, "avazu");
    assert_int_equal(clean.schema.field_count, 22);
    assert_true(clean.examples[0].label == 1 && clean.examples[0].time == 1413867600);
    assert_ok(read_text(AVAZU_ROW, &got));
    assert_same(&got, &clean);

    assert_ok(read_text("id,click,hour,site,app\n1,0,14102105,3,4\n", &clean));
    const uint64_t app_hour_site[] = {4, 5, 3};
    assert_memory_equal(clean.examples[0].ids, app_hour_site, sizeof app_hour_site);
    assert_ok(read_text("APP\tSite\tHour\tClick\n4\t3\t14102105.0\tFALSE\n", &got));
    assert_same(&got, &clean);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_way_to_save_ratings_reads_alike),
        cmocka_unit_test(skipped_lines_are_named),
        cmocka_unit_test(each_guess_is_named),
        cmocka_unit_test(any_label_with_categories_is_read),
        cmocka_unit_test(public_logs_are_read_as_published),
        cmocka_unit_test(ids_need_no_label),
        cmocka_unit_test(columns_that_do_not_fit_are_refused),
        cmocka_unit_test(bad_lines_are_refused_with_their_number),
        cmocka_unit_test(ids_may_be_text_or_wide),
        cmocka_unit_test(lines_are_read_up_to_their_limit),
        cmocka_unit_test(a_line_without_end_is_refused_early),
        cmocka_unit_test(the_scale_is_found_or_given),
        cmocka_unit_test(sorting_spans_files_and_keeps_ties_in_order),
        cmocka_unit_test(criteo_reads_alike_in_any_column_order),
        cmocka_unit_test(avazu_reads_alike_with_and_without_its_header),
    };
    folder = temp_folder_create();
    (void)snprintf(first_path, sizeof first_path, "%s/first", folder);
    (void)snprintf(second_path, sizeof second_path, "%s/second", folder);
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    temp_folder_remove(folder);
    return failed;
}
