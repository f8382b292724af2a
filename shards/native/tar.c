/* Finding the samples in a block's tar bytes. shards/format/tar.py is the general reader. */
#include "tar.h"

/* The size in a header of the plainest kind, if the contents fit in `room` bytes. */
static bool read_size(const char *header, size_t room, size_t *size, bool *cut) {
    if (memcmp(header + TAR_MAGIC_AT, TAR_MAGIC, 8) || header[TAR_PREFIX_AT] ||
        header[TAR_SIZE_AT + TAR_SIZE_DIGITS])
        return false;
    uint64_t number = 0;
    for (int place = 0; place < TAR_SIZE_DIGITS; place++) {
        unsigned digit = (unsigned char)header[TAR_SIZE_AT + place] - (unsigned)'0';
        if (digit > 7) return false;
        number = number * 8 + digit;
    }
    *cut = number > room;
    *size = (size_t)number;
    return !*cut;
}

/* The name in a PAX header whose only line is "LENGTH path=NAME\n". */
static bool read_pax_path(const char *body, size_t size, const char **name, size_t *name_size) {
    size_t digits = 0, length = 0;
    while (digits < size && digits < 8 && body[digits] >= '0' && body[digits] <= '9')
        length = length * 10 + (size_t)(body[digits++] - '0');
    if (length != size || size < digits + 7 || memcmp(body + digits, " path=", 6) ||
        body[size - 1] != '\n')
        return false;
    *name = body + digits + 6;
    *name_size = size - digits - 7;
    return true;
}

/* The name in a header, which only zeros may follow. */
static bool read_name(const char *header, const char **name, size_t *name_size) {
    static const char zeros[TAR_NAME_BYTES];
    const char *end = memchr(header, 0, TAR_NAME_BYTES);
    *name = header;
    *name_size = end ? (size_t)(end - header) : TAR_NAME_BYTES;
    return !memcmp(header + *name_size, zeros, TAR_NAME_BYTES - *name_size);
}

static int hex_digit(char c) {
    return c >= '0' && c <= '9' ? c - '0' : c >= 'A' && c <= 'F' ? c - 'A' + 10 : -1;
}

/* Split a name at its first dot. Our writer escapes only ASCII, and reserves fields with "__". */
static bool split_name(const char *name, size_t size, Member *member, bool *ascii) {
    const char *dot = memchr(name, '.', size);
    if (!dot) return false;
    member->stem = name;
    member->stem_size = (size_t)(dot - name);
    member->field = dot + 1;
    member->field_size = size - member->stem_size - 1;
    for (size_t at = 0; at < size; at++) {
        if (name[at] & 0x80) *ascii = false;
        if (name[at] == '%' && at < member->stem_size &&
            (at + 2 >= member->stem_size || name[at + 1] < '0' || name[at + 1] > '7' ||
             hex_digit(name[at + 2]) < 0))
            return false;
    }
    return member->field_size < 2 || memcmp(member->field, "__", 2);
}

size_t unescape_key(const Member *member, char *key) {
    size_t size = 0;
    for (size_t at = 0; at < member->stem_size; at++) {
        char c = member->stem[at];
        if (c == '%') {
            c = (char)(hex_digit(member->stem[at + 1]) * 16 + hex_digit(member->stem[at + 2]));
            at += 2;
        }
        key[size++] = c;
    }
    return size;
}

static int compare_fields(const Member *a, const Member *b) {
    size_t shared = a->field_size < b->field_size ? a->field_size : b->field_size;
    int order = memcmp(a->field, b->field, shared);
    return order ? order : (a->field_size > b->field_size) - (a->field_size < b->field_size);
}

static bool same_fields(const Sample *a, const Sample *b) {
    if (a->width != b->width) return false;
    for (size_t n = 0; n < a->width; n++)
        if (compare_fields(a->members + n, b->members + n)) return false;
    return true;
}

static bool number_layouts(TarIndex *index) {
    for (size_t n = 0; n < index->sample_count; n++) {
        Sample *sample = index->samples + n;
        size_t layout = 0;
        while (layout < index->layout_count &&
               !same_fields(sample, index->samples + index->layout_examples[layout]))
            layout++;
        if (layout == MOST_LAYOUTS) return false;
        if (layout == index->layout_count) index->layout_examples[index->layout_count++] = n;
        sample->layout = layout;
    }
    return true;
}

/* Add a member to the last sample, whose fields must ascend, or start a sample with it. */
static bool add_member(TarIndex *index, const Member *member) {
    if (index->sample_count && member->stem_size == member[-1].stem_size &&
        !memcmp(member->stem, member[-1].stem, member->stem_size)) {
        index->samples[index->sample_count - 1].width++;
        return compare_fields(member - 1, member) < 0;
    }
    index->samples[index->sample_count++] = (Sample){member, 1, 0};
    return true;
}

bool index_tar(const char *tar, size_t size, bool only_the_start, TarIndex *index) {
    *index = (TarIndex){.ascii = true};
    if (size % TAR_RECORD) return false;
    /* There is room for a member in every record, but only the pages in use take memory. */
    index->members = malloc((size / TAR_RECORD + 1) * sizeof(Member));
    index->samples = malloc((size / TAR_RECORD + 1) * sizeof(Sample));
    if (!index->members || !index->samples) return false;

    Member *member = index->members;
    const char *name = NULL; /* Set ahead of its member by a PAX header. */
    size_t name_size = 0;
    for (size_t at = 0; at < size;) {
        const char *header = tar + at, *value = header + TAR_RECORD;
        size_t value_size;
        bool cut = false;
        if (!read_size(header, size - at - TAR_RECORD, &value_size, &cut)) {
            if (cut && only_the_start) break;
            return false;
        }
        at += TAR_RECORD + tar_padded(value_size);
        if (header[TAR_KIND_AT] == 'x' && !name) {
            if (!read_pax_path(value, value_size, &name, &name_size)) return false;
            continue;
        }
        if (header[TAR_KIND_AT] != '0' || (!name && !read_name(header, &name, &name_size)) ||
            !split_name(name, name_size, member, &index->ascii))
            return false;
        member->value = value;
        member->value_size = value_size;
        if (!add_member(index, member++)) return false;
        name = NULL;
    }
    if (only_the_start && index->sample_count) index->sample_count--;
    return number_layouts(index);
}

void free_tar_index(TarIndex *index) {
    free(index->members);
    free(index->samples);
}
